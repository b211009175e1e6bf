# For those who have a container engine. scripts/image makes a smaller image without one.
FROM rust:1.95.0-bookworm AS build
WORKDIR /source
COPY . .
# With an explicit target the flag spares the procedural macros, which cannot be static.
RUN target="$(uname -m)-unknown-linux-gnu" \
    && RUSTFLAGS='-C target-feature=+crt-static' cargo build --locked --release --bin stowage --target "$target" \
    && cp "target/$target/release/stowage" /stowage

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        btrfs-progs ca-certificates cryptsetup-bin drbd-utils e2fsprogs lvm2 nfs-ganesha nfs-ganesha-vfs xfsprogs \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -m 1777 /run/stowage \
    && for role in '' -controller -node; do ln -s stowage "/usr/bin/hcloud-csi-driver$role"; done \
    && for name in csi wait-until; do ln -s usr/bin/stowage "/linstor-$name"; done
COPY --from=build /stowage /usr/bin/stowage
COPY LICENSE /usr/share/doc/stowage/copyright
ENTRYPOINT ["/usr/bin/stowage"]
