// Package feedtext spells what every database's feed spells alike: the hashes in names and positions, and advice.
package feedtext

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"strings"
)

// Hash returns twelve hexadecimal digits. They are stored in Redis and in the names of slots, so the method is fixed.
func Hash(parts ...string) string {
	sum := sha256.Sum256([]byte(strings.Join(parts, "\x00")))
	return hex.EncodeToString(sum[:6])
}

// Advise returns an error that states a problem, and ends with the SQL that solves it.
func Advise(problem, sql string) error { return errors.New(problem + ": run " + sql + ";") }
