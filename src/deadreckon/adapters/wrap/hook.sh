# Hands a hook's input to `deadreckon wrap`, and fails unless that answers ok. Python would take 15 ms to start.
call="$DR_HOOKS/$$"
cat >"$call.json" && mkfifo "$call.reply" && exec 3<>"$call.reply" && echo $$ >"$DR_HOOKS/calls" || exit 2
read -r reply <&3
[ "$reply" = ok ] && exit 0
echo "deadreckon: $reply" >&2
exit 2
