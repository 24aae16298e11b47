#!/bin/bash
# Runs the real Actions runner, or the stand-in for Gitea's, in a Nomad task's folder.
set -euo pipefail
{ read -r forge; credential=$(cat); } < "$NOMAD_SECRETS_DIR/credential"
cd "$NOMAD_TASK_DIR"
export HOME=$PWD

if [[ $forge == gitea ]]; then
    printf %s "$credential" > .runner
    printf 'runner:\n  fetch_interval: 200ms\n' > config.yaml
    exec "$PYTHON" -IS "$GITEA_RUNNER" daemon --config config.yaml
fi

# The runner writes beside its own files, so each gets a tree of links. It follows these four back, so they are copies.
cp -as "$ACTIONS_RUNNER" runner
cp --remove-destination "$ACTIONS_RUNNER"/bin/Runner.{Listener,Worker}{,.dll} runner/bin/
ACTIONS_RUNNER_INPUT_JITCONFIG=$credential DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1 exec runner/bin/Runner.Listener run
