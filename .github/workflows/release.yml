# docs/release.md lists the variables and the secret that this reads.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yml

  # On Debian, whose packages go into the images.
  build:
    runs-on: ubuntu-24.04
    container: rust:bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: scripts/check-versions --tag "$GITHUB_REF_NAME"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          environment-name: tools
          create-args: kubernetes-helm=4
      - run: |
          apt-get update
          apt-get install --yes --no-install-recommends busybox-static cpio e2fsprogs gcc-aarch64-linux-gnu kmod \
            libc6-dev-arm64-cross qemu-system-arm qemu-system-x86 qemu-user
      - run: micromamba run --name tools scripts/release --output target/files
      - run: scripts/test-release --files target/files
      - uses: actions/upload-artifact@v6
        with:
          name: files
          path: target/files
          if-no-files-found: error

  image:
    needs: [test, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: read
      packages: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      REPOSITORY: ${{ vars.REGISTRY_REPOSITORY || github.repository }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v7
        with:
          name: files
          path: target/files
      - name: Log in
        env:
          ACCOUNT: ${{ vars.REGISTRY_USER || github.actor }}
          # The job's own token goes only where no other account is named.
          PASSWORD: ${{ vars.REGISTRY_USER == '' && github.token || secrets.REGISTRY_PASSWORD }}
        run: buildah login --username "$ACCOUNT" --password-stdin "${REGISTRY:?set the variable REGISTRY}" <<<"$PASSWORD"
      - run: scripts/push-image target/files "$REGISTRY/$REPOSITORY"

  # Last, so that no release is announced without its image.
  publish:
    needs: image
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: files
          path: files
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          PRERELEASE: ${{ contains(github.ref_name, '-') }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes --prerelease="$PRERELEASE" files/*
