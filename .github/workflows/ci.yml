name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", torch: "2.14.1", torchvision: "0.29.1" }
          - { python: "3.10", torch: "2.11.0", torchvision: "0.26.0" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Lint, build and test
        if: matrix.python == '3.11'
        run: bash .ci/run
      - name: Test on the oldest versions
        if: matrix.python == '3.10'
        run: |
          pip install "torch==${{ matrix.torch }}" "torchvision==${{ matrix.torchvision }}" --editable ".[test]"
          pytest -n 2

  publish:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: test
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
