package main

import (
	"fmt"
	"html"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
)

const chartWidth, plotTop = 860.0, 70.0

// palette stays distinct under the common kinds of color blindness.
var palette = []string{"#999999", "#e69f00", "#009e73", "#0072b2", "#cc79a7"}

func color(series int) string { return palette[series%len(palette)] }

// point is a value at a time, in seconds.
type point struct{ at, value float64 }

// canvas is an SVG that is being drawn.
type canvas struct{ strings.Builder }

func newCanvas(title string, height float64, legend []string) *canvas {
	c := &canvas{}
	fmt.Fprintf(c, `<svg xmlns="http://www.w3.org/2000/svg" width="%g" height="%g" viewBox="0 0 %[1]g %[2]g" font-family="sans-serif" font-size="12">`+"\n", chartWidth, height)
	c.rect(0, 0, chartWidth, height, "white")
	fmt.Fprintf(c, `<text x="16" y="26" font-size="15" font-weight="bold">%s</text>`+"\n", html.EscapeString(title))
	x := 16.0
	for i, name := range legend {
		c.rect(x, 41, 11, 11, color(i))
		c.text(x+16, 51, "start", name)
		x += 36 + 7*float64(len(name))
	}
	return c
}

func (c *canvas) rect(x, y, width, height float64, fill string) {
	fmt.Fprintf(c, `<rect x="%.1f" y="%.1f" width="%.1f" height="%.1f" fill="%s"/>`+"\n", x, y, width, height, fill)
}

func (c *canvas) text(x, y float64, anchor, text string) {
	fmt.Fprintf(c, `<text x="%.1f" y="%.1f" text-anchor="%s">%s</text>`+"\n", x, y, anchor, html.EscapeString(text))
}

func (c *canvas) finish() string { return c.String() + "</svg>\n" }

// ticks returns round numbers from zero to the first that is not below highest.
func ticks(highest float64) []float64 {
	if !(highest > 0) || math.IsInf(highest, 0) {
		highest = 1
	}
	step := math.Pow(10, math.Floor(math.Log10(highest/8)))
	for _, factor := range []float64{1, 2, 5, 10} {
		if highest/(step*factor) <= 8 {
			step *= factor
			break
		}
	}
	values := []float64{0}
	for values[len(values)-1] < highest {
		values = append(values, math.Round(float64(len(values))*step*1e6)/1e6)
	}
	return values
}

// panel has a line for each entry of its chart's legend.
type panel struct {
	name  string
	lines [][]point
}

// panelChart draws panels one below the other.
func panelChart(title string, legend []string, panels ...panel) string {
	const height, gap = 200.0, 56.0
	c, top := newCanvas(title, plotTop+float64(len(panels))*(height+gap), legend), plotTop+gap/2
	for _, p := range panels {
		c.text(16, top-14, "start", p.name)
		c.plot(top, top+height, p.lines)
		top += height + gap
	}
	return c.finish()
}

// plot draws lines over time, with their axes, between two heights.
func (c *canvas) plot(top, bottom float64, lines [][]point) {
	const left, right = 70.0, chartWidth - 30
	var end, highest float64
	for _, p := range slices.Concat(lines...) {
		end, highest = max(end, p.at), max(highest, p.value)
	}
	across, up := ticks(end), ticks(highest)
	x := func(at float64) float64 { return left + (right-left)*at/across[len(across)-1] }
	y := func(value float64) float64 { return bottom - (bottom-top)*value/up[len(up)-1] }
	for _, tick := range across {
		c.text(x(tick), bottom+18, "middle", humanize.Commaf(tick)+" s")
	}
	for _, tick := range up {
		c.rect(left, y(tick), right-left, 1, "#e4e4e4")
		c.text(left-8, y(tick)+4, "end", humanize.Commaf(tick))
	}
	for i, line := range lines {
		fmt.Fprintf(c, `<polyline fill="none" stroke="%s" stroke-width="2" points="`, color(i))
		for _, p := range line {
			fmt.Fprintf(c, "%.1f,%.1f ", x(p.at), y(p.value))
		}
		c.WriteString("\"/>\n")
	}
}

// saveChart writes a chart under --out, and links it from the report.
func (l *lab) saveChart(name, svg string) (err error) {
	if l.Out == "" {
		if l.Out, err = os.MkdirTemp("", "cacheproxy-charts-"); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(l.Out, 0o755); err != nil {
		return err
	}
	path := filepath.Join(l.Out, name+".svg")
	if err := os.WriteFile(path, []byte(svg), 0o644); err != nil {
		return err
	}
	l.paragraph("![%s](%s)", name, path)
	return nil
}
