fn main() {
    // The number changes only if a program that was built for it would no longer work.
    println!("cargo:rustc-cdylib-link-arg=-Wl,-soname,libsxn.so.1");
}
