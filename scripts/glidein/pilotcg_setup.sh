#!/bin/bash
# A glideinWMS custom script: start pilotcg, and put the startd's jobs under it.
#
#   pilotcg_setup.sh GLIDEIN_CONFIG [SCOPE]
#
# docs/pilot-operators.md lists the attributes that it reads.

glidein_config=$1
# shellcheck source=/dev/null
. "$(grep '^ADD_CONFIG_LINE_SOURCE ' "$glidein_config" | tail -n 1 | cut -d ' ' -f 2-)"

attribute() { gconfig_get "$1" "$glidein_config"; }
is_true() { [[ ${1,,} == true ]]; }
is_number() { [[ $1 =~ ^[0-9]+([.][0-9]+)?$ ]]; }

# glideinWMS prefixes absdir_outattr with the place that the tarball came from.
for prefix in '' GLIDECLIENT_GROUP_ GLIDECLIENT_ ENTRY_; do
  home=$(attribute "${prefix}PILOTCG_DIR") && [[ $home ]] && break
done
error_gen=$(attribute ERROR_GEN_PATH)
pilotcg=$home/bin/pilotcg
config_dir=$PWD/condor_config.d
state_dir=$PWD/pilotcg-state

give_up() {
  echo "pilotcg_setup.sh: $1" >&2
  if is_true "$(attribute PILOTCG_REQUIRED)"; then
    "$error_gen" -error pilotcg_setup.sh WN_Resource "pilotcg is required, but $1"
    exit 1
  fi
  # glideinWMS applies this factor after this script, and nothing would make it safe.
  gconfig_add GLIDEIN_OVERLOAD_MEMORY 1
  gconfig_add PILOTCG_MODE none
  "$error_gen" -ok pilotcg_setup.sh mode none
  exit 0
}

factor() { # OWN_ATTRIBUTE GLIDEINWMS_ATTRIBUTE
  local value
  value=$(attribute "$1")
  if [[ -z $value ]]; then
    is_true "$(attribute GLIDEIN_OVERLOAD_ENABLED)" && value=$(attribute "$2") && is_number "$value" || return 1
  fi
  echo "$value"
}

start_options() {
  options=(--state-dir "$state_dir")
  local value
  value=$(attribute GLIDEIN_STARTUP_PID) && [[ $value ]] && options+=(--pilot-pid "$value")
  value=$(attribute PILOTCG_WANT_MODE) && [[ $value ]] && options+=(--mode "$value")
  if value=$(attribute PILOTCG_POLICY) && [[ $value ]]; then
    [[ $value == /* ]] || value=$(dirname "$0")/$value # where the frontend's other files land
    options+=(--config "$value")
  fi
  is_true "$(attribute PILOTCG_OBSERVE)" && options+=(--observe)
  value=$(attribute GLIDEIN_MaxMemMBs) && is_number "$value" && options+=(--memory "$value")
  value=$(attribute GLIDEIN_CPUS) && is_number "$value" && [[ $value != 0 ]] && options+=(--cpus "$value")

  # The fragment's MEMORY and NUM_CPUS replace glideinWMS's, so each factor counts once, here.
  value=$(factor PILOTCG_OVERBOOK GLIDEIN_OVERLOAD_MEMORY) && options+=(--overbook "$value")
  # glideinWMS applies a factor below 1 to the cores by itself.
  value=$(factor PILOTCG_OVERBOOK_CPUS GLIDEIN_OVERLOAD_CPUS) && [[ $value != 0* ]] && options+=(--overbook-cpus "$value")
}

install_cleanup() {
  local directory=${GWMS_DIR:-$PWD/.gwms.d}/exec/cleanup
  mkdir -p "$directory" && install -m 755 "$home/glidein/pilotcg_cleanup.sh" "$directory/"
}

[[ -x $pilotcg ]] || give_up "there is no $pilotcg. Unpack the tarball with absdir_outattr=\"PILOTCG_DIR\""
[[ -d $config_dir ]] || give_up "there is no $config_dir. It takes glideinWMS 3.10.12 or later"
PILOTCG_PYTHON=$(attribute PILOTCG_PYTHON)
export PILOTCG_PYTHON

start_options
exports=$("$pilotcg" start "${options[@]}") || give_up "it did not start; the lines above say why"
eval "$exports"
if ! "$pilotcg" htcondor configure "$config_dir" --next-wrapper "$PWD/condor_job_wrapper.sh"; then
  "$pilotcg" stop
  give_up "it could not configure the startd"
fi
gconfig_add PILOTCG_DIR "$home"
gconfig_add PILOTCG_STATE_DIR "$PILOTCG_STATE_DIR"
gconfig_add PILOTCG_MODE "$PILOTCG_MODE"
install_cleanup || echo "pilotcg_setup.sh: no cleanup script; the manager will end with the glidein" >&2
"$error_gen" -ok pilotcg_setup.sh mode "$PILOTCG_MODE" memory "$PILOTCG_ADVERTISE_MEMORY"
