package resp

// maxShortArguments keeps what a failed attempt at splitShort wastes small.
const maxShortArguments = 128

// splitShort frames and splits a request in one pass, if it is short, has come
// whole and has no fault. Most are. For any other n is 0. It appends to args.
func splitShort(buf []byte, limits *RequestLimits, args [][]byte) (_ [][]byte, n int) {
	count, n := shortLength(buf, 0, '*')
	if n == 0 || count > min(limits.Arguments, maxShortArguments) {
		return args, 0
	}
	for range count {
		size, start := shortLength(buf, n, '$')
		end := start + size
		if n = end + 2; start == 0 || n > len(buf) || buf[end] != '\r' || buf[end+1] != '\n' {
			return args, 0
		}
		args = append(args, buf[start:end])
	}
	if n > limits.Size {
		return args, 0
	}
	return args, n
}

// shortLength reads a line at buf[at:] of kind and a number from 1 to 99999. next is where it ends, or 0 if there is no such line.
func shortLength(buf []byte, at int, kind byte) (length, next int) {
	if at+3 >= len(buf) || buf[at] != kind || buf[at+1] == '0' {
		return 0, 0
	}
	i, limit := at+1, min(at+6, len(buf)-2)
	for ; i < limit && buf[i]-'0' <= 9; i++ {
		length = length*10 + int(buf[i]-'0')
	}
	if length == 0 || buf[i] != '\r' || buf[i+1] != '\n' {
		return 0, 0
	}
	return length, i + 2
}
