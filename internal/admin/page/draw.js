// Builds elements and formats figures. Text only ever goes in through textContent.

export function text(tag, className, content) {
  const node = document.createElement(tag);
  node.className = className;
  node.textContent = content;
  return node;
}

// Children that are false are left out.
export function box(tag, className, ...children) {
  const node = text(tag, className, '');
  children.filter(Boolean).forEach((child) => node.appendChild(child));
  return node;
}

const compact = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 });

// NaN stands for a figure that there is nothing to compute from.
const orDash = (format) => (n) => (Number.isFinite(n) ? format(n) : '–');
export const count = orDash((n) => compact.format(Math.round(n)));
export const rate = orDash((n) => `${compact.format(Math.round(n * 10) / 10)}/s`);
export const percent = orDash((n) => `${Math.floor(n * 1000) / 10}%`);
export const seconds = orDash((n) => (n < 0.9995 ? `${compact.format(Math.round(n * 1e4) / 10)} ms` : `${compact.format(n)} s`));
export const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? '' : 's'}`;

function svg(tag, attributes) {
  const node = document.createElementNS('http://www.w3.org/2000/svg', tag);
  Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
  return node;
}

// chart draws points of {time, value} from zero to top, or to the highest of them.
export function chart(className, title, points, format, top) {
  const now = points.at(-1)?.time ?? 0;
  const span = Math.max(now - (points[0]?.time ?? 0), 10);
  const known = points.filter((p) => Number.isFinite(p.value));
  const highest = Math.max(...known.map((p) => p.value));
  const ceiling = top ?? (highest * 1.1 || 1);

  const plot = svg('svg', { viewBox: '0 0 100 100', preserveAspectRatio: 'none', role: 'img', 'aria-label': title });
  if (known.length > 0) {
    const x = (p) => (100 - ((now - p.time) / span) * 100).toFixed(2);
    const line = known.map((p) => `L${x(p)} ${(100 - (p.value / ceiling) * 100).toFixed(2)}`).join('');
    plot.append(
      svg('path', { class: 'area', d: `M${x(known[0])} 100${line}V100Z` }),
      svg('path', { class: 'stroke', d: `M${line.slice(1)}h0` }),
    );
  }
  const since = span < 120 ? `${Math.round(span)} s` : `${Math.round(span / 60)} min`;
  return box('figure', `chart ${className}`,
    box('figcaption', '', text('span', 'label', title), text('b', '', format(points.at(-1)?.value))),
    plot,
    box('div', 'axis', text('span', '', `last ${since}`), text('span', '', known.length > 0 ? `peak ${format(highest)}` : 'no data yet')));
}
