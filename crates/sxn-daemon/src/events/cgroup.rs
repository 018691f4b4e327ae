//! The container that a cgroup's path names.

use sxn_api::event::Container;

/// What runtimes put before a container's id, with systemd's cgroup driver and without.
const PREFIXES: [(&str, &str); 5] = [
    ("docker-", "docker"),
    ("libpod-", "podman"),
    ("cri-containerd-", "containerd"),
    ("nerdctl-", "containerd"),
    ("crio-", "cri-o"),
];

/// The outermost container, since its contents can name their own cgroups.
pub fn container(cgroup: &str) -> Option<Container> {
    let is_id = |id: &&str| id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    let names: Vec<_> = cgroup.split('/').collect();
    let (id, runtime) = names.iter().zip(&names[1..]).find_map(|(parent, name)| {
        let name = name.strip_suffix(".scope").unwrap_or(name);
        // containerd writes slice:cri-containerd:id when its driver differs from the kubelet's.
        let name = name.split_once(":cri-containerd:").map_or(name, |(_, id)| id);
        let prefixed = PREFIXES
            .iter()
            .find_map(|(prefix, runtime)| Some((name.strip_prefix(prefix)?, *runtime)));
        let bare = (name, if *parent == "docker" { "docker" } else { "containerd" });
        Some(prefixed.unwrap_or(bare)).filter(|(id, _)| is_id(id))
    })?;
    Some(Container { id: id.to_owned(), runtime: runtime.to_owned() })
}

#[cfg(test)]
mod tests {
    use sxn_api::event::unit_of as unit;

    use super::*;

    #[test]
    fn names_the_runtime_of_each_layout() {
        let id = "0123456789abcdef".repeat(4);
        for (layout, runtime) in [
            ("/system.slice/docker-ID.scope", Some("docker")),
            ("/docker/ID/init.scope", Some("docker")),
            ("/machine.slice/libpod-ID.scope/container", Some("podman")),
            ("/libpod_parent/libpod-ID", Some("podman")),
            (
                "/user.slice/user-1000.slice/user@1000.service/user.slice/libpod-ID.scope",
                Some("podman"),
            ),
            ("/kubepods.slice/kubepods-pod1.slice/cri-containerd-ID.scope", Some("containerd")),
            (
                "/system.slice/containerd.service/kubepods-pod1.slice:cri-containerd:ID",
                Some("containerd"),
            ),
            ("/kubepods/burstable/pod1/ID", Some("containerd")),
            ("/kubepods.slice/kubepods-pod1.slice/crio-ID.scope", Some("cri-o")),
            ("/kubepods/pod1/crio-ID", Some("cri-o")),
            ("/machine.slice/libpod-conmon-ID.scope", None),
            ("/kubepods.slice/crio-conmon-ID.scope", None),
            ("/system.slice/docker.service", None),
            ("", None),
        ] {
            let expected =
                runtime.map(|runtime| Container { id: id.clone(), runtime: runtime.into() });
            assert_eq!(container(&layout.replace("ID", &id)), expected, "{layout}");
        }
    }

    #[test]
    fn a_user_cannot_name_the_unit() {
        assert_eq!(
            unit("/system.slice/system-getty.slice/getty@tty1.service"),
            Some("getty@tty1.service")
        );
        assert_eq!(
            unit("/user.slice/user-1.slice/user@1.service/nginx.service"),
            Some("user@1.service")
        );
        assert_eq!(unit("/plain/nginx.service"), None);
        assert_eq!(unit("/"), None);
    }
}
