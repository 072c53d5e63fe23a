package wire

import "golang.org/x/sys/unix"

// mapMemory returns memory that takes no room until it is written to.
func mapMemory(size int) ([]byte, error) {
	return unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
}

func remapMemory(data []byte, size int) ([]byte, error) {
	return unix.Mremap(data, size, unix.MREMAP_MAYMOVE)
}

func unmapMemory(data []byte) { _ = unix.Munmap(data) } // It fails only for memory that is not mapped.
