package policy

import "math/big"

// outline is a simple pattern for a set of keys, with one step for each byte or run of bytes. Two outlines can be tested for a
// common key, which shows when the file is read whether a key template can fall under a rule. An outline may fit more keys than
// its set has, but never fewer.
type outline []step

type step struct {
	bytes             *big.Int // bit c is set if byte c fits
	optional, repeats bool
	// separator marks punctuation in a literal, and column marks a placeholder for a column's value. A column never matches a
	// separator. Otherwise the template user:<id> would be accepted for the rule user:<id:int>:orders.
	separator, column bool
}

func byteSet(fits func(byte) bool) *big.Int {
	set := new(big.Int)
	for c := range 256 {
		if fits(byte(c)) {
			set.SetBit(set, c, 1)
		}
	}
	return set
}

var (
	anyByte   = byteSet(func(byte) bool { return true })
	decDigits = byteSet(isDigit)
	hexDigits = byteSet(isHex)
	anyRest   = step{bytes: anyByte, optional: true, repeats: true}
)

func only(c byte) *big.Int { return new(big.Int).SetBit(new(big.Int), int(c), 1) }

func (o outline) literal(text string) outline {
	for _, c := range []byte(text) {
		o = append(o, step{bytes: only(c), separator: !isWordByte(c)})
	}
	return o
}

func (o outline) oneOrMore(s step) outline {
	more := s
	more.optional, more.repeats = true, true
	return append(o, s, more)
}

func (o outline) value(q param) outline {
	switch {
	case q.typ == Int:
		return append(o, step{bytes: only('-'), optional: true}).oneOrMore(step{bytes: decDigits})
	case q.typ == UUID:
		for _, c := range uuidLayout {
			if c == '-' {
				o = append(o, step{bytes: only('-')})
			} else {
				o = append(o, step{bytes: hexDigits})
			}
		}
		return o
	case len(q.then) == 1:
		return o.oneOrMore(step{bytes: new(big.Int).AndNot(anyByte, only(q.then[0]))})
	}
	return o.oneOrMore(step{bytes: anyByte})
}

func (r *Rule) outline() outline {
	o := outline{}.literal(r.head())
	if !r.Params.written {
		return append(o, anyRest)
	}
	for _, q := range r.Params.params {
		o = o.value(q).literal(string(q.then))
	}
	return o
}

// outline returns the outline of t's keys. A placeholder that is not among values counts as a column.
func (t KeyTemplate) outline(values Params) outline {
	o := outline{}.literal(t.lead)
	for _, s := range t.slots {
		if i := values.index(s.name); i >= 0 {
			o = o.value(values.params[i])
		} else {
			o = o.oneOrMore(step{bytes: anyByte, column: true})
		}
		o = o.literal(s.then)
	}
	if t.group {
		return append(o, anyRest)
	}
	return o
}

// canTake reports whether some key of t can fit r. keys is t's outline. When in doubt, it reports true.
func (r *Rule) canTake(t KeyTemplate, keys outline) bool {
	if len(t.slots) == 0 && !t.group {
		key := []byte(t.lead)
		return hasPrefix(key, r.Prefix) && r.Params.match(key[len(r.Prefix):], nil)
	}
	return keys.meets(r.outline())
}

// meets reports whether some key fits both outlines, by walking the two together.
func (o outline) meets(other outline) bool {
	type place struct{ ours, theirs int }
	seen := map[place]bool{}
	for todo := []place{{}}; len(todo) > 0; {
		at := todo[len(todo)-1]
		if todo = todo[:len(todo)-1]; seen[at] {
			continue
		}
		seen[at] = true
		ours, theirs := o[at.ours:], other[at.theirs:]
		if len(ours) == 0 && len(theirs) == 0 {
			return true
		}
		if len(ours) > 0 && ours[0].optional {
			todo = append(todo, place{at.ours + 1, at.theirs})
		}
		if len(theirs) > 0 && theirs[0].optional {
			todo = append(todo, place{at.ours, at.theirs + 1})
		}
		if len(ours) > 0 && len(theirs) > 0 && ours[0].meets(theirs[0]) {
			todo = append(todo, place{ours[0].after(at.ours), theirs[0].after(at.theirs)})
		}
	}
	return false
}

func (s step) meets(other step) bool {
	return (!s.column || !other.separator) && new(big.Int).And(s.bytes, other.bytes).Sign() != 0
}

// after returns the index of the next step once s, whose index is i, has matched a byte.
func (s step) after(i int) int {
	if s.repeats {
		return i
	}
	return i + 1
}
