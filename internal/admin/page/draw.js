// Formats figures and draws charts.
import { box, keyed } from './dom.js';

const compact = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 });
const units = {
  count: (n) => compact.format(Math.round(n)),
  rate: (n) => `${compact.format(Math.round(n * 10) / 10)}/s`,
  percent: (n) => `${Math.floor(n * 1000) / 10}%`,
  seconds: (n) => (n > 0 && n < 0.9995 ? `${compact.format(Math.round(n * 1e4) / 10)} ms` : `${compact.format(n)} s`),
};

// A figure is null if there was nothing to compute it from.
export const format = (unit, n) => (Number.isFinite(n) ? units[unit](n) : '–');
export const period = (seconds) => (seconds < 90 ? `${Math.round(seconds)} s` : `${Math.round(seconds / 60)} min`);
export const clock = (time) => new Date(time).toLocaleTimeString('en-GB');

function svg(tag, attributes) {
  const node = document.createElementNS('http://www.w3.org/2000/svg', tag);
  Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
  return node;
}

export function bar(share) {
  const node = svg('svg', { class: 'bar', 'aria-hidden': true });
  node.append(svg('rect', { width: `${Math.max(share * 100, 1)}%`, height: 6, rx: 3 }));
  return node;
}

// unbroken splits points into runs, and leaves a gap at each point that has no value.
function unbroken(points) {
  const runs = [[]];
  points.forEach((point) => (point.value === null ? runs.push([]) : runs.at(-1).push(point)));
  return runs.filter((run) => run.length > 0);
}

// chart draws points of {time, value} between two times.
export function chart({ title, unit }, points, { from, to }) {
  const runs = unbroken(points.filter((p) => p.time >= from));
  const peak = Math.max(...runs.flat().map((p) => p.value));
  const top = unit === 'percent' ? 1 : Math.max(peak * 1.1, 0) || 1;
  const x = (p) => (((p.time - from) / (to - from)) * 100).toFixed(2);
  const line = (run) => run.map((p) => `${x(p)} ${(100 - (p.value / top) * 100).toFixed(2)}`).join('L');

  const plot = svg('svg', { viewBox: '0 0 100 100', preserveAspectRatio: 'none', role: 'img', 'aria-label': title });
  plot.append(
    svg('path', { class: 'area', d: runs.map((run) => `M${x(run[0])} 100L${line(run)}V100Z`).join('') }),
    svg('path', { class: 'stroke', d: runs.map((run) => `M${line(run)}h0`).join('') }),
  );
  return keyed(title, box('figure', 'chart',
    box('figcaption', '', box('span', 'detail', title), box('b', '', format(unit, points.at(-1)?.value))),
    plot,
    box('div', 'axis', box('span', '', clock(from)), box('span', 'peak', `peak ${format(unit, peak)}`), box('span', '', clock(to)))));
}
