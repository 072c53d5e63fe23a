package acl

import (
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// scriptRefusals is how Redis 7.0, and later versions, word a refusal inside a script. They give it the code ERR, not NOPERM.
var scriptRefusals = []string{"The user executing the script", "ACL failure in script"}

// RefusedInScript reports whether a script has stopped at a command that its user may not run.
func RefusedInScript(reply []byte) bool {
	return slices.ContainsFunc(scriptRefusals, func(words string) bool { return resp.HasCode(reply, "ERR "+words) })
}

// Refused reports whether err comes from Redis's access rules, inside a script or outside.
func Refused(err error) bool {
	says := func(words string) bool { return strings.Contains(err.Error(), words) }
	return err != nil && (says("NOPERM") || slices.ContainsFunc(scriptRefusals, says))
}
