name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  # Advisories appear without a commit.
  schedule:
    - cron: "17 5 * * 1"

permissions:
  contents: read

jobs:
  # Everything but the cluster tests, whose scripts are not in this repository.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    container:
      image: rust:1-bookworm
      # Some tests make namespaces, and one boots systemd in them.
      options: --init --privileged
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      - uses: mamba-org/setup-micromamba@v2
      - run: git config --global --add safe.directory '*'
      - run: rustup component add clippy rustfmt
      - run: apt-get update && apt-get install --yes python3-venv
      - run: .ci/run

  other-systems:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable && rustup default stable
      - run: .ci/rust
      - run: .ci/install package
      - run: .ci/install git

  advisories:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: cargo install --locked cargo-deny
      - run: cargo deny check advisories

  release:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: [test, other-systems, advisories]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable && rustup default stable
      - run: release/install-tools
      - run: release/dist
      - run: release/publish "$GITHUB_REF_NAME"
        env:
          GH_TOKEN: ${{ github.token }}
