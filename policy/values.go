package policy

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

func parseText(s string) (string, error) { return s, nil }

func (r *reader) parsePath(s string) (string, error) {
	if s == "" {
		return "", errors.New("is empty: write the path of a file")
	}
	return r.resolve(s), nil
}

// word normalizes a keyword or a quantity, in which case and surrounding space do not matter.
func word(s string) string { return strings.ToLower(strings.TrimSpace(s)) }

func parseBool(s string) (bool, error) {
	switch word(s) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	return false, errors.New("is not a boolean: write true or false")
}

// choice parses one of names into its index.
func choice[T ~int](names []string) func(string) (T, error) {
	return func(s string) (T, error) {
		if i := slices.Index(names, word(s)); i >= 0 {
			return T(i), nil
		}
		return 0, errors.New("is not one of the choices: " + suggest(s, names))
	}
}

func intFrom(least int) func(string) (int, error) {
	return func(s string) (int, error) {
		n, err := strconv.Atoi(word(s))
		if err != nil || n < least || n > math.MaxInt32 {
			return 0, fmt.Errorf("is not a whole number from %d to %d: write one, in digits alone", least, math.MaxInt32)
		}
		return n, nil
	}
}

var quantitySyntax = regexp.MustCompile(`^(\d+(?:\.\d+)?) ?([a-z%]*)$`)

// quantity splits "1.5 GB" into 1.5 and "gb".
func quantity(s string) (n float64, unit string, ok bool) {
	m := quantitySyntax.FindStringSubmatch(word(s))
	if m == nil {
		return 0, "", false
	}
	n, err := strconv.ParseFloat(m[1], 64)
	return n, m[2], err == nil
}

var sizeUnits = map[string]float64{
	"b": 1, "kb": 1 << 10, "kib": 1 << 10, "mb": 1 << 20, "mib": 1 << 20, "gb": 1 << 30, "gib": 1 << 30,
}

// maxSize leaves room to add sizes up without overflow.
const maxSize = min(1<<50, math.MaxInt)

func parseSize(s string) (int, error) {
	n, unit, ok := quantity(s)
	switch size := n * sizeUnits[unit]; {
	case !ok || sizeUnits[unit] == 0:
		return 0, errors.New("is not a size: write a number and B, kB, MB or GB, such as 64kB")
	case size < 1 || size > maxSize:
		return 0, fmt.Errorf("is out of range: write a size from 1B to %dGB", maxSize>>30)
	default:
		return int(size), nil
	}
}

const (
	day = 24 * time.Hour
	// maxDuration leaves room to add jitter without overflow.
	maxDuration = 36500 * day
)

// parseDurationOrZero is for settings that 0 turns off.
func parseDurationOrZero(s string) (time.Duration, error) {
	d, err := time.ParseDuration(strings.TrimSpace(s))
	switch n, unit, ok := quantity(s); {
	case ok && unit == "" && n != 0:
		return 0, errors.New("has no unit: add ms, s, m, h or d, as in 30s")
	case ok && unit == "d":
		d = scale(day, min(n, float64(maxDuration/day+1)))
	case err != nil:
		return 0, errors.New("is not a duration: write a number and ms, s, m, h or d, such as 30s or 1h30m")
	}
	if d != 0 && (d < minTTL || d > maxDuration) {
		return 0, fmt.Errorf("is out of range: write a duration from %v to %dd", minTTL, maxDuration/day)
	}
	return d, nil
}

func parseDuration(s string) (time.Duration, error) {
	d, err := parseDurationOrZero(s)
	if err == nil && d == 0 {
		return 0, fmt.Errorf("cannot be zero: write %v or more", minTTL)
	}
	return d, err
}

func parseJitter(s string) (Jitter, error) {
	if n, unit, ok := quantity(s); ok && unit == "%" {
		if n >= 100 {
			return Jitter{}, errors.New("leaves no TTL: write less than 100%")
		}
		return Jitter{Percent: n}, nil
	}
	d, err := parseDurationOrZero(s)
	if err != nil {
		return Jitter{}, fmt.Errorf("%w, or write a percentage such as 10%%", err)
	}
	return Jitter{Fixed: d}, nil
}
