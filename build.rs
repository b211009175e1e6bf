//! Compiles the gRPC definitions in pure Rust, so that no system `protoc` is needed.

const FILES: [&str; 6] =
    ["admin.proto", "csi.proto", "peer.proto", "registration.proto", "sync.proto", "transfer.proto"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(FILES, ["proto"])?;
    tonic_prost_build::configure().btree_map(".").compile_fds(descriptors)?;
    Ok(())
}
