# Source this before `flwr run`. The flwr command calls its makers' servers before it loads any app.
export FLWR_TELEMETRY_ENABLED=0
export FLWR_DISABLE_UPDATE_CHECK=1
export FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1
# Its own settings, in which the default is this machine and not a hosted grid.
export FLWR_HOME="${XDG_STATE_HOME:-$HOME/.local/state}/surlon/flower"
