//! The kernel fields that the programs read. The daemon finds each in the running kernel's BTF and
//! passes its offset as a read-only global, so one object serves every kernel.

/// The offset of an optional field that this kernel lacks.
pub const ABSENT: u32 = u32::MAX;

macro_rules! fields {
    ($($field:ident: $($source:literal)|+,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Field {
            $($field,)+
        }

        impl Field {
            pub const ALL: &[Self] = &[$(Self::$field),+];

            /// Where to look, in order: `type.member`, or `function(parameter)` for a position.
            /// An empty source makes the field optional.
            pub const fn sources(self) -> &'static [&'static str] {
                match self {
                    $(Self::$field => &[$($source),+],)+
                }
            }
        }
    };
}

fields! {
    TaskStorage: "task_struct.bpf_storage",
    TaskWalk: "task_struct.nameidata",
    TaskLeader: "task_struct.group_leader",
    TaskParent: "task_struct.real_parent",
    TaskCred: "task_struct.cred",
    TaskRealCred: "task_struct.real_cred",
    TaskTgid: "task_struct.tgid",
    TaskStart: "task_struct.start_time",
    TaskMemory: "task_struct.mm",
    TaskFiles: "task_struct.files",
    TaskPid: "task_struct.thread_pid",
    TaskCgroups: "task_struct.cgroups",
    TaskLoginUid: "task_struct.loginuid" | "",
    TaskStatus: "task_struct.thread_info.status",
    RegistersCall: "pt_regs.orig_ax",
    RegistersDi: "pt_regs.di",
    RegistersSi: "pt_regs.si",
    RegistersBx: "pt_regs.bx",
    RegistersCx: "pt_regs.cx",
    CredUid: "cred.uid",
    CredSavedUid: "cred.suid",
    CredEffectiveUid: "cred.euid",
    CredFsUid: "cred.fsuid",
    CredNamespace: "cred.user_ns",
    NamespaceLevel: "user_namespace.level",
    NamespaceOwner: "user_namespace.owner",
    NamespaceUids: "user_namespace.uid_map",
    NamespaceGids: "user_namespace.gid_map",
    IdMapCount: "uid_gid_map.nr_extents",
    IdMapInline: "uid_gid_map.extent",
    IdMapSorted: "uid_gid_map.forward",
    PidLevel: "pid.level",
    PidNumbers: "pid.numbers",
    PidNamespaceInode: "pid_namespace.ns.inum",
    MemoryProgram: "mm_struct.exe_file",
    MemoryArgumentsStart: "mm_struct.arg_start",
    MemoryArgumentsEnd: "mm_struct.arg_end",
    FilesTable: "files_struct.fdt",
    TableSize: "fdtable.max_fds",
    TableFiles: "fdtable.fd",
    CgroupsUnified: "css_set.dfl_cgrp",
    CgroupNode: "cgroup.kn",
    NodeParent: "kernfs_node.parent" | "kernfs_node.__parent",
    NodeName: "kernfs_node.name",
    WalkMount: "nameidata.path.mnt",
    WalkDentry: "nameidata.path.dentry",
    WalkInode: "nameidata.inode",
    WalkLastName: "nameidata.last.name",
    WalkLastLength: "nameidata.last.len",
    WalkLastType: "nameidata.last_type",
    WalkDepth: "nameidata.depth",
    WalkState: "nameidata.state",
    WalkLinks: "nameidata.total_link_count",
    WalkName: "nameidata.name",
    WalkOuter: "nameidata.saved",
    WalkDescriptor: "nameidata.dfd",
    WalkDirectoryOwner: "nameidata.dir_vfsuid" | "nameidata.dir_uid",
    WalkDirectoryMode: "nameidata.dir_mode",
    FilenameText: "filename.name",
    PathMount: "path.mnt",
    PathDentry: "path.dentry",
    FileMount: "file.f_path.mnt",
    FileDentry: "file.f_path.dentry",
    FileInode: "file.f_inode",
    FileFlags: "file.f_flags",
    FileMode: "file.f_mode",
    DentryParent: "dentry.d_parent",
    DentryInode: "dentry.d_inode",
    DentryName: "dentry.d_name.name",
    DentryNameLength: "dentry.d_name.len",
    DentryNameHash: "dentry.d_name.hash",
    DentryHashed: "dentry.d_hash.pprev",
    InodeMode: "inode.i_mode",
    InodeUid: "inode.i_uid",
    InodeGid: "inode.i_gid",
    InodeLinks: "inode.i_nlink",
    InodeNumber: "inode.i_ino",
    InodeGeneration: "inode.i_generation",
    InodeFilesystem: "inode.i_sb",
    InodeAcl: "inode.i_acl" | "",
    AclCount: "posix_acl.a_count" | "",
    AclEntries: "posix_acl.a_entries" | "",
    FilesystemDevice: "super_block.s_dev",
    FilesystemMagic: "super_block.s_magic",
    FilesystemNamespace: "super_block.s_user_ns",
    MountFilesystem: "vfsmount.mnt_sb",
    MountRoot: "vfsmount.mnt_root",
    MountIdMap: "vfsmount.mnt_idmap" | "vfsmount.mnt_userns",
    MountIdMapOwner: "mnt_idmap.owner" | "",
    MountIdMapUids: "mnt_idmap.uid_map" | "user_namespace.uid_map",
    MountIdMapGids: "mnt_idmap.gid_map" | "user_namespace.gid_map",
    MountPublic: "mount.mnt",
    MountParent: "mount.mnt_parent",
    MountPoint: "mount.mnt_mountpoint",
    AttributesValid: "iattr.ia_valid",
    SocketMount: "unix_sock.path.mnt" | "",
    SocketDentry: "unix_sock.path.dentry" | "",
    SocketInner: "socket.sk",
    RequestFile: "io_kiocb.file" | "",
    SetattrDentry: "bpf_lsm_inode_setattr(dentry)",
}

pub const FIELDS: usize = Field::ALL.len();
