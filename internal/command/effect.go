package command

import "strings"

// OnlyReads reports whether it makes no difference to anyone else that the command has run.
func (s *Spec) OnlyReads() bool {
	return s.Flags&(Shared|Write|Script) == Shared && !strings.HasSuffix(s.Name, "publish")
}
