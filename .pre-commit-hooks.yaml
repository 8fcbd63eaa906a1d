- id: qharden-check
  name: qharden profile check
  description: Looks for mistakes in sandbox profiles. Set `files` to where yours are
  language: rust
  entry: qharden profile check
  files: (^|/)profiles/[^/]+\.toml$
