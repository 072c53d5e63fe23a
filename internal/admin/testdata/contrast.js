// Lists each text on the page whose contrast is below the 4.5 that WCAG AA asks of small text.
(() => {
  const channels = (colour) => colour.match(/[\d.]+/g).map(Number);
  const linear = (c) => (c / 255 <= 0.04045 ? c / 255 / 12.92 : ((c / 255 + 0.055) / 1.055) ** 2.4);
  const luminance = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);
  const ancestry = (node) => (node ? [getComputedStyle(node), ...ancestry(node.parentElement)] : []);
  const faint = [];
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const styles = ancestry(texts.currentNode.parentElement);
    const colours = [channels(styles[0].color), styles.map((style) => channels(style.backgroundColor)).find((colour) => colour[3] !== 0)];
    const [dark, light] = colours.map(luminance).sort((a, b) => a - b);
    const translucent = styles.some((style) => style.opacity !== '1') || colours.some((colour) => colour.length > 3);
    if (translucent || (light + 0.05) / (dark + 0.05) < 4.5) faint.push(texts.currentNode.data);
  }
  return faint.join(' | ');
})();
