package main

import (
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
)

// report writes Markdown to out, and progress to log.
type report struct {
	out, log io.Writer
	began    time.Time

	suite   string
	headed  bool       // the suite's heading is printed
	goals   [][]string // of the suite
	skipped []string

	workloads, failures, met, missed int
}

func (r *report) progress(format string, args ...any) {
	elapsed := int(time.Since(r.began).Seconds())
	fmt.Fprintf(r.log, "%2d:%02d %s\n", elapsed/60, elapsed%60, fmt.Sprintf(format, args...))
}

func (r *report) paragraph(format string, args ...any) {
	fmt.Fprintf(r.out, format+"\n\n", args...)
}

// table prints nothing if there are no rows.
func (r *report) table(header []string, rows ...[]string) {
	if len(rows) == 0 {
		return
	}
	for _, row := range slices.Concat([][]string{header, slices.Repeat([]string{"---"}, len(header))}, rows) {
		fmt.Fprintf(r.out, "| %s |\n", strings.Join(row, " | "))
	}
	fmt.Fprintln(r.out)
}

func (r *report) beginSuite(name string) { r.suite, r.headed, r.goals = name, false, nil }

func (r *report) endSuite() { r.table([]string{"Goal", "Measured", "Reach", "Result"}, r.goals...) }

func (r *report) beginWorkload(name string) {
	if !r.headed {
		r.paragraph("## %s", r.suite)
	}
	r.headed = true
	r.workloads++
	r.progress("%s: %s", r.suite, name)
}

// skip says each thing once.
func (r *report) skip(what string, why missingProgram) {
	if !slices.Contains(r.skipped, what) {
		r.skipped = append(r.skipped, what)
		r.paragraph("Skipped %s: %v.", what, why)
	}
}

func (r *report) fail(workload string, err error) {
	r.failures++
	r.progress("  failed")
	r.paragraph("**Failed: %s**\n\n```text\n%v\n```", workload, err)
}

func (r *report) finish() error {
	if r.workloads == 0 {
		return errors.New("no workload was run")
	}
	r.paragraph("Goals met: %d of %d. The run took %v.", r.met, r.met+r.missed, time.Since(r.began).Round(time.Second))
	if r.failures > 0 {
		return fmt.Errorf("%d of %d workloads failed", r.failures, r.workloads)
	}
	return nil
}

func (r *report) goal(what, measured, reach string, met bool) {
	result := "met"
	if met {
		r.met++
	} else {
		result = "**missed**"
		r.missed++
	}
	r.goals = append(r.goals, []string{what, measured, reach, result})
}

// unit formats a figure.
type unit func(float64) string

func (r *report) atLeast(what string, measured, bound float64, in unit) {
	r.goal(what, in(measured), "at least "+in(bound), measured >= bound)
}

func (r *report) atMost(what string, measured, bound float64, in unit) {
	r.goal(what, in(measured), "at most "+in(bound), measured <= bound)
}

func (r *report) under(what string, measured, bound float64, in unit) {
	r.goal(what, in(measured), "under "+in(bound), measured < bound)
}

func (r *report) exactly(what string, measured, want float64) {
	r.goal(what, count(measured), count(want), measured == want)
}

const megabyte = 1 << 20

func count(n float64) string    { return humanize.Commaf(math.Round(n)) }
func ratio(n float64) string    { return fmt.Sprintf("%.2f", n) }
func fraction(n float64) string { return fmt.Sprintf("%.3f", n) }

// megabytes is empty for a figure that was not taken.
func megabytes(bytes float64) string {
	if bytes == 0 {
		return ""
	}
	return fmt.Sprintf("%.0f MB", bytes/megabyte)
}

// seconds is empty for a figure that was not taken.
func seconds(s float64) string {
	switch {
	case s == 0:
		return ""
	case s < 999.5e-6:
		return fmt.Sprintf("%.3g µs", s*1e6)
	case s < 999.5e-3:
		return fmt.Sprintf("%.3g ms", s*1e3)
	}
	return fmt.Sprintf("%.3g s", s)
}

// percentiles are the p50, the p99 and the longest of times.
func percentiles(times []float64) []string {
	return []string{seconds(median(times)), seconds(quantile(times, 0.99)), seconds(quantile(times, 1))}
}

// percent is empty for what was not measured.
func percent(share float64) string {
	if share == 0 || math.IsNaN(share) {
		return ""
	}
	return fmt.Sprintf("%.0f%%", 100*share)
}
