package main

import (
	"debug/buildinfo"
	"fmt"
	"regexp"
	"runtime"
	"strings"

	"github.com/prometheus/procfs"
)

var versionNumber = regexp.MustCompile(`\d+\.\d+(\.\d+)?`)

func describeMachine(l *lab) error {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return err
	}
	cpus, err := proc.CPUInfo()
	if err != nil {
		return err
	}
	ram, err := proc.Meminfo()
	if err != nil {
		return err
	}
	kernel, err := proc.SysctlStrings("kernel.osrelease")
	if err != nil {
		return err
	}
	build, err := buildinfo.ReadFile(l.Binary)
	if err != nil {
		return err
	}
	versions := []string{fmt.Sprintf("cacheproxy %s built with %s", build.Main.Version, build.GoVersion)}
	for _, program := range []struct {
		name, flag string
		find       func() (string, error)
	}{
		{"Redis", "--version", findRedis}, {"redis-benchmark", "--version", findBenchmark}, {"PostgreSQL", "--version", findPostgres},
		{"MariaDB", "--version", findMariaDB}, {"twemproxy", "--version", findTwemproxy}, {"HAProxy", "-v", findHAProxy},
	} {
		if path, err := program.find(); err == nil {
			text, err := output(command(l.ctx, path, program.flag))
			if err != nil {
				return err
			}
			versions = append(versions, program.name+" "+versionNumber.FindString(text))
		}
	}

	l.paragraph("# Benchmark")
	l.paragraph("%d cores of %s (%s) and %.0f GB, shared by clients, proxies and servers. Linux %s. %s.", runtime.NumCPU(),
		cpus[0].ModelName, runtime.GOARCH, float64(*ram.MemTotalBytes)/(1<<30), kernel[0], strings.Join(versions, ", "))
	l.paragraph("Compared sides take turns of %v in each of %d rounds, in changing order. A figure is the median, with the lowest and highest in brackets; "+
		"one without brackets was measured once or did not vary. Ratios are taken round by round. The side `%s` repeats the first, to show what chance does. "+
		"Unless a workload says otherwise, there are %d clients, %d-byte values and no pipelining.", l.RunTime, l.Rounds, noise, crowd, usualSize)
	if l.Quick {
		l.paragraph("**This is a quick run, at sizes too small for its figures and goals to mean anything.**")
	}
	return nil
}
