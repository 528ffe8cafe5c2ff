# Each Monday, every lesson on the newest releases that pyproject.toml allows.
name: newest
on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ hashFiles('data/manifest.json') }}
      - run: make newest
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: newest-lessons
          path: build/newest-lessons
