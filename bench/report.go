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

// report writes Markdown to out, and progress to log. A suite's tables are printed when the suite ends.
type report struct {
	out, log io.Writer
	began    time.Time

	suite, about string
	headed       bool // the suite's heading is printed
	tables       []*table
	goals        table
	skipped      []string

	workloads, failures, met, missed int
}

type table struct {
	columns string // the headings, with " | " between them
	rows    [][]string
}

func (r *report) progress(format string, args ...any) {
	elapsed := int(time.Since(r.began).Seconds())
	fmt.Fprintf(r.log, "%2d:%02d %s\n", elapsed/60, elapsed%60, fmt.Sprintf(format, args...))
}

func (r *report) paragraph(format string, args ...any) {
	fmt.Fprintf(r.out, format+"\n\n", args...)
}

// row adds a row to the suite's table that has these columns.
func (r *report) row(columns string, cells ...string) {
	i := slices.IndexFunc(r.tables, func(t *table) bool { return t.columns == columns })
	if i < 0 {
		i, r.tables = len(r.tables), append(r.tables, &table{columns: columns})
	}
	r.tables[i].rows = append(r.tables[i].rows, cells)
}

func (r *report) beginSuite(name string) {
	r.suite, r.about, r.headed = name, "", false
	r.tables, r.goals = nil, table{columns: "Goal | Measured | Target | Result"}
}

// describe sets the paragraph under the suite's heading. Neither is printed unless a workload runs.
func (r *report) describe(format string, args ...any) { r.about = fmt.Sprintf(format, args...) }

func (r *report) endSuite() {
	for _, t := range append(r.tables, &r.goals) {
		if len(t.rows) == 0 {
			continue
		}
		fmt.Fprintf(r.out, "| %s |\n|%s\n", t.columns, strings.Repeat("---|", len(t.rows[0])))
		for _, row := range t.rows {
			fmt.Fprintf(r.out, "| %s |\n", strings.Join(row, " | "))
		}
		fmt.Fprintln(r.out)
	}
}

func (r *report) beginWorkload(name string) {
	if !r.headed {
		r.paragraph("## %s\n\n%s", r.suite, r.about)
	}
	r.headed = true
	r.workloads++
	r.progress("%s: %s", r.suite, name)
}

// skip reports what cannot run, once for the whole run.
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

// goal records whether the workload has reached a target.
func (l *lab) goal(what, measured, target string, met bool) {
	result := "met"
	if met {
		l.met++
	} else {
		result = "**missed**"
		l.missed++
	}
	l.goals.rows = append(l.goals.rows, []string{l.name + ": " + what, measured, target, result})
}

// The goals below judge a figure by its median.

func (l *lab) atLeast(what string, measured spread, bound float64, in unit) {
	l.goal(what, measured.in(in), "at least "+in(bound), measured.median >= bound)
}

func (l *lab) atMost(what string, measured spread, bound float64, in unit) {
	l.goal(what, measured.in(in), "at most "+in(bound), measured.median <= bound)
}

func (l *lab) under(what string, measured spread, bound float64, in unit) {
	l.goal(what, measured.in(in), "under "+in(bound), measured.median < bound)
}

// exactly is met only if every round gave want.
func (l *lab) exactly(what string, measured spread, want float64) {
	l.goal(what, measured.in(count), count(want), measured == once(want))
}

// unit formats a figure.
type unit func(float64) string

const megabyte = 1 << 20

func count(n float64) string         { return humanize.Commaf(math.Round(n)) }
func ratio(n float64) string         { return fmt.Sprintf("%.2f", n) }
func fraction(n float64) string      { return fmt.Sprintf("%.3f", n) }
func megabytes(bytes float64) string { return fmt.Sprintf("%.1f MB", bytes/megabyte) }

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
