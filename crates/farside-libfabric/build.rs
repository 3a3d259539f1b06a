//! Keeps the library mapped after libfabric has closed it, since its threads may still run.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
