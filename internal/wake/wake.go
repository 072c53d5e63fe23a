// Package wake sends and checks for signals between goroutines, without ever blocking.
package wake

// Signal wakes the goroutine that waits on a channel with room for one, if it is not due to wake already.
func Signal(waiter chan<- struct{}) {
	select {
	case waiter <- struct{}{}:
	default:
	}
}

// Happened reports whether event is closed or holds a signal, which it takes.
func Happened(event <-chan struct{}) bool {
	select {
	case <-event:
		return true
	default:
		return false
	}
}
