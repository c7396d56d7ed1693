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
is_below_one() { [[ $1 =~ ^0+([.][0-9]+)?$ ]]; }
is_percentage() { [[ $1 =~ ^0*(100|[0-9]{1,2})\ *%?$ ]]; }
is_drawn() { is_percentage "$1" && (($(od -An -N3 -tu4 /dev/urandom) % 100 < 10#${BASH_REMATCH[1]})); }

# glideinWMS prefixes absdir_outattr with the place that the tarball came from.
for prefix in '' GLIDECLIENT_GROUP_ GLIDECLIENT_ ENTRY_; do
  home=$(attribute "${prefix}PILOTCG_DIR") && [[ $home ]] && break
done
error_gen=$(attribute ERROR_GEN_PATH)
# shellcheck disable=SC2034 # add_condor_vars_line reads it
condor_vars_file=$(attribute CONDOR_VARS_FILE)
pilotcg=$home/bin/pilotcg
config_dir=$PWD/condor_config.d
state_dir=$PWD/pilotcg-state
policy=$(attribute PILOTCG_POLICY)
[[ -z $policy || $policy == /* ]] || policy=$(dirname "$0")/$policy # where the frontend's other files land

only_observes() { is_true "$(attribute PILOTCG_OBSERVE)" || grep -qsiE '^observe: *(true|yes|on)\b' "$policy"; }

# glideinWMS applies these factors after this script, and without enforcement nothing would make them safe.
drop_overload() {
  is_true "$(attribute PILOTCG_KEEP_OVERLOAD)" && return
  for name in GLIDEIN_OVERLOAD_MEMORY GLIDEIN_OVERLOAD_CPUS; do
    is_below_one "$(attribute $name)" || gconfig_add $name 1
  done
}

advertise() { # NAME TEXT. glideinWMS passes the text through eval, so only plain characters stay.
  gconfig_add "$1" "$(printf %s "${2:0:400}" | LC_ALL=C tr -c 'A-Za-z0-9 .,:/_=%-' ' ' | tr -s ' ')"
  add_condor_vars_line "$1" S - + N Y -
}

give_up() {
  echo "pilotcg_setup.sh: $1" >&2
  if is_true "$(attribute PILOTCG_REQUIRED)"; then
    "$error_gen" -error pilotcg_setup.sh WN_Resource "pilotcg is required, but $1"
    exit 1
  fi
  only_observes || drop_overload
  gconfig_add PILOTCG_MODE none
  advertise PilotcgMode none
  advertise PilotcgProblems "$1"
  "$error_gen" -ok pilotcg_setup.sh mode none
  exit 0
}

# A percentage is drawn once, here, so that glideinWMS's later scripts agree.
settle_overload() {
  local enabled
  enabled=$(attribute GLIDEIN_OVERLOAD_ENABLED)
  # 3.10.12 to 3.10.14 have no such switch. Nothing on the node names the version, but their memory script is listed.
  if grep -qs '^294d224d3c0c20b661b3b9f86429c3552fe88385 ' "$(attribute GLIDEIN_WORK_DIR)/signature.sha1"; then
    gconfig_add GLIDEIN_OVERLOAD_ENABLED true
  elif [[ $enabled == *% ]]; then
    gconfig_add GLIDEIN_OVERLOAD_ENABLED "$(is_drawn "$enabled" && echo true || echo false)"
  fi
}

# A factory that draws its switch has factors beside it. Without any, its "false" is the entry's rule.
factory_forbids() {
  local enabled factors
  enabled=$(attribute GLIDEIN_OVERLOAD_ENABLED) factors="$(attribute GLIDEIN_OVERLOAD_MEMORY) $(attribute GLIDEIN_OVERLOAD_CPUS)"
  [[ ${enabled,,} == false ]] && ! is_true "$(attribute PILOTCG_OVERRIDE_FACTORY)" &&
    awk '{ exit $1 + 0 > 1 || $2 + 0 > 1 }' <<<"$factors"
}

# Sets `source`, and `value` unless the policy has the last word.
choose_factor() { # OWN_ATTRIBUTE POLICY_KEY GLIDEINWMS_ATTRIBUTE
  local factorys=
  is_true "$(attribute GLIDEIN_OVERLOAD_ENABLED)" && is_number "$(attribute "$3")" && factorys=$(attribute "$3")
  if [[ $is_forbidden ]]; then
    source='factory off' value=1
  elif value=$(attribute "$1") && [[ $value ]]; then
    source=attribute
  elif grep "^  $2 " <<<"$policy_lines" | grep -qv '(default)$' && ! is_below_one "$factorys"; then
    source=policy
  else
    source=${factorys:+factory} source=${source:-none} value=$factorys
  fi
}

# As glideinWMS will work them out. Nothing: what the site granted.
glidein_cpus() {
  local value
  value=$(attribute GLIDEIN_CPUS)
  case ${value,,} in '') echo 1 ;; 0 | node) grep -c ^processor /proc/cpuinfo ;; *) is_number "$value" && echo "$value" ;; esac
}

glidein_memory() {
  local value cores=1
  value=$(attribute GLIDEIN_MaxMemMBs)
  if [[ -z $value ]] && is_true "$(attribute GLIDEIN_MaxMemMBs_Estimate)"; then
    [[ $(attribute GLIDEIN_CPUS) ]] || cores=$(grep -c ^processor /proc/cpuinfo)
    value=$(awk -v cores="$cores" '$1 == "MemTotal:" { print int($2 / 1024 / cores) }' /proc/meminfo)
  fi
  is_number "$value" && echo "$value"
}

# The seconds until the startd is shut down, as condor_startup.sh will work them out.
glidein_lifetime() {
  local wall retire longest_job
  wall=$(attribute GLIDEIN_Max_Walltime) retire=$(attribute GLIDEIN_Retire_Time)
  longest_job=$(attribute GLIDEIN_Job_Max_Time)
  if [[ $wall =~ ^[1-9][0-9]{2,6}$ ]]; then
    ((wall > 600)) && echo $((wall - 500)) # less an update interval and the time for a graceful shutdown
  elif [[ $retire =~ ^[1-9][0-9]{0,6}$ && $longest_job =~ ^[1-9][0-9]{0,6}$ ]]; then
    echo $((retire + longest_job))
  else
    return 1
  fi
}

# A startd that limits its jobs with cgroups goes on doing so only if pilotcg leaves the slot's cgroups alone.
observe() {
  options+=(--observe)
  if [[ -z $(attribute PILOTCG_WANT_MODE) ]] &&
    grep -qisE '^\s*CREATE_CGROUP_WITHOUT_ROOT[ =]+true' "$glidein_config" "$config_dir"/*; then
    options+=(--mode polling)
  fi
}

choose_options() {
  options=(--state-dir "$state_dir") memory_factor=1
  local value
  value=$(attribute GLIDEIN_Site)
  options+=(--site="${value:-$(attribute GLIDEIN_Entry_Name)}" --entry="$(attribute GLIDEIN_Entry_Name)")
  value=$(attribute GLIDEIN_STARTUP_PID) && [[ $value ]] && options+=(--pilot-pid "$value")
  value=$(attribute PILOTCG_WANT_MODE) && [[ $value ]] && options+=(--mode "$value")
  [[ $policy ]] && options+=(--config "$policy")
  value=$(glidein_memory) && options+=(--memory "$value")
  value=$(glidein_cpus) && options+=(--cpus "$value")
  value=$(glidein_lifetime) && options+=(--lifetime "$value")

  value=$(attribute PILOTCG_ROLLOUT)
  is_percentage "${value:=100}" || give_up "PILOTCG_ROLLOUT is $value. Write a percentage, such as 25%"
  if only_observes; then
    observe
  elif ! is_drawn "$value"; then
    observe
    drop_overload
  fi

  # The fragment's MEMORY and NUM_CPUS replace glideinWMS's, so each factor counts once, here.
  policy_lines=$([[ $policy ]] && "$pilotcg" config check "$policy" 2>/dev/null)
  choose_factor PILOTCG_OVERBOOK pool.overbook GLIDEIN_OVERLOAD_MEMORY
  memory_source=$source
  is_below_one "$value" && memory_factor=$value value=1
  [[ $value ]] && options+=(--overbook "$value")
  choose_factor PILOTCG_OVERBOOK_CPUS pool.overbook_cpus GLIDEIN_OVERLOAD_CPUS
  cpus_source=$source
  # glideinWMS applies a factor below 1 to the cores by itself.
  [[ $value ]] && ! is_below_one "$value" && options+=(--overbook-cpus "$value")
}

# Keeps the last line of pilotcg's standard error, for the ad.
call_pilotcg() {
  local code=0
  "$pilotcg" "$@" 2>pilotcg-setup.err || code=$?
  cat pilotcg-setup.err >&2
  return $code
}
last_words() { tail -n 1 pilotcg-setup.err | sed 's/^pilotcg: //'; }

install_cleanup() {
  local directory=${GWMS_DIR:-$PWD/.gwms.d}/exec/cleanup
  mkdir -p "$directory" && install -m 755 "$home/glidein/pilotcg_cleanup.sh" "$directory/"
}

[[ -x $pilotcg ]] || give_up "there is no $pilotcg. Unpack the tarball with absdir_outattr=\"PILOTCG_DIR\""
[[ -d $config_dir ]] || give_up "there is no $config_dir. It takes glideinWMS 3.10.12 or later"
PILOTCG_PYTHON=$(attribute PILOTCG_PYTHON)
export PILOTCG_PYTHON

# glideinWMS clears these before it starts the startd. Until then they are the site's.
without_sites_knobs() { (unset "${!_CONDOR_@}" "${!_condor_@}" && "$@"); }

is_forbidden=$(factory_forbids && echo true)
settle_overload
choose_options
exports=$(call_pilotcg start "${options[@]}") || give_up "it did not start: $(last_words)"
eval "$exports"
PATH=$(attribute CONDOR_DIR)/sbin:$PATH # its starter checks the policy's expressions
if ! without_sites_knobs call_pilotcg htcondor configure "$config_dir" --next-wrapper "$PWD/condor_job_wrapper.sh" --memory-factor "$memory_factor"; then
  "$pilotcg" stop
  give_up "it could not configure the startd: $(last_words)"
fi
advertise PilotcgOverbookSource "$memory_source"
advertise PilotcgOverbookCpusSource "$cpus_source"
# glideinWMS would multiply the cores of static slots by its own factor.
[[ $cpus_source == factory || $cpus_source == none ]] || only_observes || is_below_one "$(attribute GLIDEIN_OVERLOAD_CPUS)" || gconfig_add GLIDEIN_OVERLOAD_CPUS 1
gconfig_add PILOTCG_DIR "$home"
gconfig_add PILOTCG_STATE_DIR "$PILOTCG_STATE_DIR"
gconfig_add PILOTCG_MODE "$PILOTCG_MODE"
install_cleanup || echo "pilotcg_setup.sh: no cleanup script; the manager will end with the glidein" >&2
"$error_gen" -ok pilotcg_setup.sh mode "$PILOTCG_MODE" memory "$(awk "BEGIN { printf \"%.0f\", $PILOTCG_ADVERTISE_MEMORY * $memory_factor }")"
