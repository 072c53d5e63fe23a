package wire

import (
	"sync"
	"unsafe"
)

// region is the read buffer for one large message. On Linux it is a memory mapping: it grows without a copy, an Outbox can send
// from it without a copy, and its memory returns to the system as soon as it is released. So relaying a message takes about as
// much memory as the message has bytes.
type region struct {
	data   []byte
	mapped bool // data is not on Go's heap
	users  int  // counts its inbox and the chunks that borrow from it
}

// regions guards the fields of every region, and lists those that are in use.
var regions = struct {
	sync.Mutex
	all map[*region]struct{}
}{all: map[*region]struct{}{}}

func newRegion(size int) *region {
	r := &region{users: 1}
	var err error
	r.data, err = mapMemory(size)
	if r.mapped = err == nil; !r.mapped {
		r.data = make([]byte, size)
	}
	regions.Lock()
	defer regions.Unlock()
	regions.all[r] = struct{}{}
	return r
}

// grow reports whether it could make the region larger. The bytes stay, but their address may change.
func (r *region) grow(size int) bool {
	regions.Lock()
	defer regions.Unlock()
	if !r.mapped || r.users > 1 {
		return false
	}
	data, err := remapMemory(r.data, size)
	if err == nil {
		r.data = data
	}
	return err == nil
}

// borrow returns the region that b lies in, and keeps that region unchanged until release. It returns nil if b lies in none, or
// is so small a part of its region that keeping the region would waste memory.
func borrow(b []byte) *region {
	at := uintptr(unsafe.Pointer(unsafe.SliceData(b)))
	regions.Lock()
	defer regions.Unlock()
	for r := range regions.all {
		if at-uintptr(unsafe.Pointer(unsafe.SliceData(r.data))) < uintptr(len(r.data)) && len(b) >= len(r.data)/4 {
			r.users++
			return r
		}
	}
	return nil
}

func (r *region) release() {
	regions.Lock()
	r.users--
	unused := r.users == 0
	if unused {
		delete(regions.all, r)
	}
	regions.Unlock()
	if unused && r.mapped {
		unmapMemory(r.data)
	}
}
