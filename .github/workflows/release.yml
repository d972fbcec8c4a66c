# A tag such as v0.1.0 publishes the binaries, the Lambda zips and the image.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  TAG: ${{ github.ref_name }}

jobs:
  build:
    strategy:
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: arm64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - name: Compare the tag with the crate's version
        run: grep --fixed-strings --line-regexp "version = \"${TAG#v}\"" Cargo.toml
      # Debian 11 has an older glibc than Lambda's Amazon Linux 2023, so one binary runs in both places.
      - name: Build the image
        run: docker build --build-arg BUILD_IMAGE=rust:1.95-bullseye --tag dsql-mirror .
      - name: Run the demo in the image, and its binary on Amazon Linux
        run: |
          docker run --name demo dsql-mirror demo
          docker cp demo:/usr/local/bin/dsql-mirror .
          docker run --volume "$PWD/dsql-mirror:/bootstrap:ro" amazonlinux:2023 /bootstrap demo
      - name: Package the binary
        run: .ci/package dsql-mirror "dsql-mirror-$TAG-linux-$ARCH" dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: dist
      - name: Push the image
        env:
          TOKEN: ${{ github.token }}
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${TAG#v}-$ARCH
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker tag dsql-mirror "$image"
          docker push "$image"

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Join the images, and publish the files with their checksums
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${TAG#v}
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker buildx imagetools create --tag "$image" "$image-x86_64" "$image-arm64"
          digest=$(docker buildx imagetools inspect "$image" --format '{{json .Manifest}}' | jq --raw-output .digest)
          sha256sum dsql-mirror-* >SHA256SUMS
          gh release create "$TAG" dsql-mirror-* SHA256SUMS --repo "$GITHUB_REPOSITORY" \
            --generate-notes --notes "Image: \`$image@$digest\`"
