package main

// counter reads a number that only grows.
type counter func() (float64, error)

// rise returns how much a counter rises during work.
func rise(read counter, work func() error) (float64, error) {
	before, err := read()
	if err != nil {
		return 0, err
	}
	if err := work(); err != nil {
		return 0, err
	}
	after, err := read()
	return after - before, err
}

// cpuSeconds counts a process's CPU time. For pid 0 it stays at zero.
func cpuSeconds(pid int) counter {
	return func() (float64, error) {
		if pid == 0 {
			return 0, nil
		}
		used, err := cpuTime(pid)
		return used.Seconds(), err
	}
}
