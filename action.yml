name: qharden
description: Checks and verifies sandbox profiles, and compares them with those of the base branch
inputs:
  profiles:
    description: The profiles' files, one on each line
    required: true
  baseline:
    description: A profile that is the most which they may allow. It is read from the base branch
    default: ""
  base:
    description: The branch to compare with
    default: ${{ github.base_ref || github.event.repository.default_branch }}
  allow-looser:
    description: With "true", a profile that allows more than on the base branch is reported and does not fail
    default: "false"
  sarif:
    description: Where to write the findings
    default: qharden.sarif
outputs:
  sarif:
    description: The file with the findings
    value: ${{ inputs.sarif }}
runs:
  using: composite
  steps:
    - run: command -v qharden || cargo install --locked --path "$GITHUB_ACTION_PATH"
      shell: bash
    - run: '"$GITHUB_ACTION_PATH/contrib/action/run"'
      shell: bash
      env:
        INPUT_PROFILES: ${{ inputs.profiles }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_BASE: ${{ inputs.base }}
        INPUT_ALLOW_LOOSER: ${{ inputs.allow-looser }}
        INPUT_SARIF: ${{ inputs.sarif }}
