package command

import "bytes"

// incrementForm says where an increment's parts are. A negative index counts from the end.
type incrementForm struct {
	result string // the read that gives the new value
	member int    // index of the field or member; 0 for a string
	amount int    // index of the amount; 0 if no argument always holds it
	zero   string // the amount that changes nothing
	pair   bool   // the amount is an option, and the reply is the new value and the amount
}

// Addition describes a command whose Op is Increment. It shares no memory with the command's arguments.
type Addition struct {
	// Result is the read that gives the new value.
	Result [][]byte
	// Neutral is the command with an amount that changes nothing.
	Neutral [][]byte
	// Amount is nil unless the reply is a pair of the new value and the amount, as INCREX's is.
	Amount []byte
}

// Addition takes an increment apart. args must hold a key.
func (s *Spec) Addition(args [][]byte) Addition {
	form, neutral := s.increment, make([][]byte, len(args))
	for i, arg := range args {
		neutral[i] = bytes.Clone(arg)
	}
	index := func(at int) int { return min((at+len(args))%len(args), len(args)-1) }
	key, zero := neutral[1], []byte("0")
	a := Addition{Result: [][]byte{[]byte(form.result), key}, Neutral: neutral}
	if form.member != 0 {
		a.Result = append(a.Result, neutral[index(form.member)])
	}
	switch {
	case form.pair:
		a.Amount, a.Neutral = []byte("1"), [][]byte{neutral[0], key, []byte("BYINT"), zero}
		if at := max(s.Option(args, "byint"), s.Option(args, "byfloat")); at != 0 && at+1 < len(args) {
			a.Amount, a.Neutral[2] = neutral[at+1], neutral[at]
		}
	case form.amount == 0 && len(args) == 2:
		a.Neutral = [][]byte{[]byte("INCRBY"), key, zero}
	case form.amount != 0 && index(form.amount) > 1:
		a.Neutral[index(form.amount)] = []byte(form.zero)
	}
	return a
}
