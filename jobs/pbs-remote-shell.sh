#!/bin/sh
# Replaces ssh inside a PBS job: [OPTION...] HOST COMMAND...
while [ "${1#-}" != "$1" ]; do shift; done

# Open MPI strips the domain, but pbs_tmrsh accepts only the name as written in the node file.
host=$(awk -v name="$1" '
    $1 == name { host = $1; exit }
    !host && index($1, name ".") == 1 { host = $1 }
    END { print host ? host : name }' "$PBS_NODEFILE")
shift

# PBS kills a task's session when its first process exits, so Open MPI 5's daemon must not detach.
command=
for word; do
    [ "$word" != --daemonize ] || word=--leave-session-attached
    command="$command $word"
done

# pbs_tmrsh runs no shell, and Open MPI writes the command in the syntax of the login shell.
shell=$(getent passwd "$(id -u)" | cut -d: -f7)
case $shell in
    *csh) ;;
    *) shell=/bin/sh ;;
esac

# A task's output goes to the job's output file, which appears only after the job ends, so a failing
# task also writes it to the shared file system. A task does not inherit this environment, so pass
# the search paths that the job's modules set.
log=${COLLTUNE_SHARED_DIRECTORY:+$COLLTUNE_SHARED_DIRECTORY/remote-$host-$$.log}
# shellcheck disable=SC2016
pbs_tmrsh "$host" /usr/bin/env "PATH=$PATH" ${LD_LIBRARY_PATH:+"LD_LIBRARY_PATH=$LD_LIBRARY_PATH"} \
    /bin/sh -c '
        output=$("$1" -c "$2" 2>&1) && exit
        status=$?
        printf "%s\n" "$output" | tee ${3:+"$3"} >&2
        exit $status' sh "$shell" "$command" "$log" && exit
status=$?

echo "pbs_tmrsh to host $host exited with status $status" >&2
if [ -f "$log" ]; then
    cat "$log" >&2
    rm -f "$log"
fi
: >"$COLLTUNE_FAILURE_MARKER"
exit $status
