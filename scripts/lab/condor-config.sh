# shellcheck shell=bash
# What the lab's site and its glideins both need to be one HTCondor pool on loopback.

# shellcheck disable=SC2034 # the scripts that source this one read it
BROKER_PORTS=(9621 9622 9623 9624)

start_config() { # DIRECTORY
  mkdir -p "$1"/{log,spool,execute,lock,run,condor_config.d}
  cat >"$1/config" <<CONFIG
RELEASE_DIR = /usr
LIBEXEC = /usr/libexec/condor
LOCAL_DIR = $1
LOCAL_CONFIG_DIR = $1/condor_config.d
LOG = $1/log
SPOOL = $1/spool
EXECUTE = $1/execute
LOCK = $1/lock
RUN = $1/run
PROCD_ADDRESS = $1/lock/procd
CONDOR_HOST = 127.0.0.1
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = false
USE_SHARED_PORT = false
ENABLE_IPV6 = false
SEC_USE_FAMILY_SESSION = false
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = *
ALLOW_WRITE = *
ALLOW_DAEMON = *
ALLOW_NEGOTIATOR = *
ALLOW_ADMINISTRATOR = *
UID_DOMAIN = localhost
TRUST_UID_DOMAIN = true
FILESYSTEM_DOMAIN = localhost
RUNBENCHMARKS = false
ENABLE_KERNEL_TUNING = false
ENABLE_URL_TRANSFERS = false
STARTER_LIST = STARTER
SSH_TO_JOB_SSHD_CONFIG_TEMPLATE = /usr/lib/condor/condor_ssh_to_job_sshd_config_template
MOUNT_UNDER_SCRATCH =
CONFIG
}

# Four more daemons would take a guest too long to start.
has_brokers() { [[ ${IN_NATIVE:-} ]]; }
