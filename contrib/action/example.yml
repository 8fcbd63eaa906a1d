# Copy this to .github/workflows/ in your repository. In place of `./`, write where qharden is, such as ./tools/qharden.
on: pull_request
permissions:
  contents: read
  security-events: write
jobs:
  profiles:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: ./
        with:
          profiles: grader.toml
          baseline: team.toml
      - uses: github/codeql-action/upload-sarif@v3
        if: ${{ !cancelled() }}
        with:
          sarif_file: qharden.sarif
