#!/bin/bash
# A glideinWMS cleanup script, which pilotcg_setup.sh installs: stop pilotcg, and log its summary and its journal.
#
#   pilotcg_cleanup.sh GLIDEIN_CONFIG

glidein_config=$1
attribute() { grep "^$1 " "$glidein_config" | tail -n 1 | cut -d ' ' -f 2-; }

state_dir=$(attribute PILOTCG_STATE_DIR)
[[ $state_dir ]] || exit 0
pilotcg=$(attribute PILOTCG_DIR)/bin/pilotcg
PILOTCG_PYTHON=$(attribute PILOTCG_PYTHON)
export PILOTCG_PYTHON

# The work directory is deleted next, so this is the journal's last chance to leave the node.
site=$(attribute GLIDEIN_Site) entry=$(attribute GLIDEIN_Entry_Name)
"$pilotcg" stop --state-dir "$state_dir" --print-journal --site="${site:-$entry}" --entry="$entry"
if keep=$(attribute PILOTCG_JOURNAL_DIR) && [[ $keep ]]; then
  mkdir -p "$keep" && for journal in "$state_dir"/journal.jsonl{.1,}; do
    [[ ! -f $journal ]] || { cat "$journal" && echo; }
  done >"$keep/pilotcg-$HOSTNAME-$(attribute GLIDEIN_STARTUP_PID)-$(date +%s).jsonl"
fi
exit 0
