package keyformat

import (
	"context"
	"errors"
	"regexp"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/policy"
)

// headBytes is enough of a string to tell its format.
const headBytes = 64

// format names the kind of value that a key holds. It contains no part of the value, so it is safe to log.
type format string

// These are the formats that a rule can store.
const (
	jsonObject  format = "a JSON object"
	jsonArray   format = "a JSON array"
	plainString format = "a string"
	hash        format = "a hash"
	sortedSet   format = "a sorted set"
)

const absent format = ""

var storedAs = map[policy.Shape]format{policy.JSON: jsonObject, policy.Rows: jsonArray, policy.Raw: plainString, policy.Hash: hash, policy.ZSet: sortedSet}

// serializations match the start of a value, with each byte read as one character.
var serializations = map[format]*regexp.Regexp{
	"a Python pickle":      regexp.MustCompile(`^\x80[\x02-\x05]`),
	"a PHP serialization":  regexp.MustCompile(`^(a:\d+:\{|[sOCE]:\d+:"|[bid]:[-+.\dE]+;$|N;$|\x00\x00\x00\x02[^\x00])`), // the last is igbinary's
	"a Java serialization": regexp.MustCompile(`^\xac\xed\x00\x05`),
	"a Ruby Marshal dump":  regexp.MustCompile(`^\x00?\x04\x08`),
	"a Rails cache entry":  regexp.MustCompile(`^\x00\x11`),
}

func (f format) serialized() bool { return serializations[f] != nil }

// fits reports whether an application that expects the given shape can read this format. Under raw, JSON fits too, but a framework's
// serialization does not.
func (f format) fits(shape policy.Shape) bool {
	return f == storedAs[shape] || shape == policy.Raw && (f == jsonObject || f == jsonArray)
}

func formatOfString(head []byte) format {
	characters := make([]rune, len(head))
	for i, b := range head {
		characters[i] = rune(b)
	}
	text := string(characters)
	for name, start := range serializations {
		if start.MatchString(text) {
			return name
		}
	}
	switch text = strings.TrimSpace(text); {
	case strings.HasPrefix(text, "{"):
		return jsonObject
	case strings.HasPrefix(text, "["):
		return jsonArray
	}
	return plainString
}

// formatOf reads a key's type and, of a string, its start.
func formatOf(ctx context.Context, client redis.UniversalClient, key string) (format, error) {
	switch kind, err := client.Type(ctx, key).Result(); {
	case err != nil, kind == "none":
		return absent, err
	case kind == "zset":
		return sortedSet, nil
	case kind != "string":
		return format("a " + kind), nil
	}
	head, err := client.GetRange(ctx, key, 0, headBytes-1).Bytes()
	if refused(err) {
		// No rule needs GETRANGE, so a confined user may lack it.
		head, err = client.Get(ctx, key).Bytes()
	}
	if errors.Is(err, redis.Nil) || err == nil && len(head) == 0 {
		return absent, nil // It has just gone, or is empty and so has no format.
	}
	return formatOfString(head[:min(len(head), headBytes)]), err
}

// refused reports whether Redis denies or lacks a command, so that asking again would not help.
func refused(err error) bool {
	return redis.HasErrorPrefix(err, "NOPERM") || redis.HasErrorPrefix(err, "unknown command")
}
