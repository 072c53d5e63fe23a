package invalidate

import (
	"strconv"
	"strings"
)

// maxCheckpoints covers a replica that lags by a minute of constant writes.
const maxCheckpoints = 600

// server is what a Redis says of itself in INFO.
//
// A primary's writes form a history, named by a replication ID and counted by an offset.
// A restart or a promotion starts a new one, and says how much of its parent it has.
type server struct {
	process string
	replica bool
	id      string
	offset  int64

	parentID     string // empty if there is none
	parentOffset int64
}

func parseInfo(info string) server {
	fields := map[string]string{}
	for line := range strings.Lines(info) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), ":")
		fields[name] = value
	}
	s := server{process: fields["run_id"], replica: fields["role"] == "slave", id: fields["master_replid"]}
	s.offset, _ = strconv.ParseInt(fields["master_repl_offset"], 10, 64)
	// Redis gives the first offset that is not the parent's, or -1.
	if next, _ := strconv.ParseInt(fields["second_repl_offset"], 10, 64); next > 0 {
		s.parentID, s.parentOffset = fields["master_replid2"], next-1
	}
	return s
}

// history relates one history's offsets to the journal.
type history struct {
	server      server // as last seen
	checkpoints []checkpoint
}

// checkpoint says that a server which has reached offset has every invalidation up to serial.
type checkpoint struct {
	offset int64
	serial serial
}

func (h *history) add(c checkpoint) {
	if c.serial > h.last() {
		h.checkpoints = append(h.checkpoints[max(len(h.checkpoints)-maxCheckpoints, 0):], c)
	}
}

func (h *history) last() serial {
	if len(h.checkpoints) == 0 {
		return 0
	}
	return h.checkpoints[len(h.checkpoints)-1].serial
}

// reachedAt returns the last invalidation that a server surely has at offset.
func (h *history) reachedAt(offset int64) (reached serial) {
	for _, c := range h.checkpoints {
		if c.offset <= offset {
			reached = c.serial
		}
	}
	return reached
}
