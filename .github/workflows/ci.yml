name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]
  schedule:
    - cron: "17 4 * * 1" # torch's next release moves without us

permissions:
  contents: read

jobs:
  check:
    name: Lint, types, wheel, site and every test
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: site
          path: site

  test:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.os || 'ubuntu-latest' }}
    continue-on-error: ${{ matrix.preview || false }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: macOS, os: macos-latest, python: "3.12" }
          - { name: Windows, os: windows-latest, python: "3.12" }
          - { name: Newest Python, python: "3.14" } # onnxruntime, which the tests need, has no build for 3.15
          - { name: Oldest versions, python: "3.10", resolution: lowest-direct }
          - { name: Next torch, python: "3.12", preview: true }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install uv
      - run: uv pip install --system --resolution ${{ matrix.resolution || 'highest' }} --editable ".[test]"
      - if: matrix.preview
        run: uv pip install --system --upgrade --prerelease allow --index https://download.pytorch.org/whl/nightly/cpu torch torchvision
      - run: pytest -n 2

  publish:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: [check, test]
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      contents: read
      id-token: write # PyPI's trusted publishing
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Check that the tag is the package's version
        run: test "v$(python -c 'import attnzoo; print(attnzoo.__version__)')" = "$GITHUB_REF_NAME"
      - run: pip install build && python -m build
      - uses: pypa/gh-action-pypi-publish@release/v1
