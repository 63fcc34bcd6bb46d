function draw(component) {
  const { cards, log, large, selected } = component.data;
  const grid = element(freshRoot(component), "div", large ? "grid large" : "grid");
  for (const { id, title, counts, ends, outside, statistics, alert, ceiling, zeros } of cards) {
    const card = element(grid, "div", id === selected ? "card selected" : "card");
    card.title = title;
    makePickable(component, card, id);
    element(card, "div", "title", title.length > 30 ? `…${title.slice(-29)}` : title);
    const heights = counts.map((count) => (log ? Math.log1p(count) : Math.min(count, ceiling ?? count))), tallest = Math.max(...heights, 1e-9);
    const svg = card.appendChild(document.createElementNS("http://www.w3.org/2000/svg", "svg"));
    const pad = Math.max(9 - counts.length, 0) / 2; // A constant is one bar, not a block.
    svg.setAttribute("viewBox", `${-pad} -100 ${counts.length + 2 * pad} 100`);
    svg.setAttribute("preserveAspectRatio", "none");
    const bars = heights.map((height, at) => (height ? `M${at} 0v${-Math.max((100 * height) / tallest, 2.5)}h1V0z` : ""));
    svg.appendChild(document.createElementNS(svg.namespaceURI, "path")).setAttribute("d", bars.join(""));
    const axis = element(card, "div", "row muted");
    element(axis, "span", outside[0] ? "alert" : "", outside[0] ? `◂ ${outside[0]} below ${ends[0]}` : ends[0]);
    if (ceiling) element(axis, "span", "", `${zeros}, cut off`);
    element(axis, "span", outside[1] ? "alert" : "", outside[1] ? `${outside[1]} above ${ends[1]} ▸` : ends[1]);
    const table = element(card, "div", "statistics");
    for (const [name, value] of statistics) {
      const row = element(table, "div", "row");
      element(row, "span", "muted", name);
      element(row, "span", "", value);
    }
    if (alert) element(card, "div", "alert", alert);
  }
}
