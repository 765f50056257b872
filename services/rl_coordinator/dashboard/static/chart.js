// <line-chart .plot=${{ lines, format, highest, steps }}>. A line has `label`, `colour` (a CSS variable) and `points`.

const HEIGHT = 190;
const WHOLE_STEPS = [1, 2, 5].flatMap((digit) => [0, 1, 2, 3, 4, 5].map((power) => digit * 10 ** power));
const scheme = matchMedia("(prefers-color-scheme: dark)");
const colourOf = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

function columnsOf(lines) {
  const steps = [...new Set(lines.flatMap((line) => line.points.map(([step]) => step)))].sort((a, b) => a - b);
  return [steps, ...lines.map((line) => new Map(line.points)).map((values) => steps.map((n) => values.get(n) ?? null))];
}

class LineChart extends HTMLElement {
  #plot;
  #chart;
  #drawn = {};
  #sizes = new ResizeObserver(() => this.#chart?.setSize({ width: this.clientWidth, height: HEIGHT }));
  #recolour = () => this.#chart?.redraw(true, true);

  set plot(plot) {
    this.#plot = plot;
    if (this.isConnected) this.#draw();
  }

  connectedCallback() {
    this.#sizes.observe(this);
    scheme.addEventListener("change", this.#recolour);
    this.#draw();
  }

  disconnectedCallback() {
    this.#sizes.disconnect();
    scheme.removeEventListener("change", this.#recolour);
    this.#chart?.destroy();
    this.#chart = null;
  }

  #draw() {
    const { lines, steps } = this.#plot;
    const columns = columnsOf(lines);
    const wanted = {
      shape: JSON.stringify([steps, this.#plot.highest, lines.map((line) => line.label)]),
      data: JSON.stringify(columns),
    };
    if (!this.#chart || wanted.shape !== this.#drawn.shape) {
      this.#chart?.destroy();
      this.#chart = new uPlot(this.#options(), columns, this);
    } else if (wanted.data !== this.#drawn.data) {
      this.#chart.setData(columns);
    }
    this.#drawn = wanted;
  }

  #options() {
    const { lines, format, highest, steps } = this.#plot;
    const axis = {
      stroke: colourOf("--muted"),
      font: `12px ${getComputedStyle(this).fontFamily}`,
      ticks: { show: false },
    };
    const padded = (_, low, high) => uPlot.rangeNum(Math.min(low, 0), high || Number(!low), 0.1, true);
    // Away from the pointer, the legend has the latest value.
    const legend = (chart, value, line, index) =>
      format(index == null ? chart.data[line].findLast((y) => y != null) : value);
    return {
      width: this.clientWidth,
      height: HEIGHT,
      padding: [10, 12, 0, 0],
      cursor: { y: false, drag: { x: false } },
      scales: { x: { time: false, range: [0, Math.max(steps, 1)] }, y: { range: highest ? [0, highest] : padded } },
      axes: [
        { ...axis, size: 26, grid: { show: false }, incrs: WHOLE_STEPS.toSorted((a, b) => a - b) },
        { ...axis, size: 52, grid: { stroke: colourOf("--line"), width: 1 }, values: (_, ticks) => ticks.map(format) },
      ],
      series: [
        { label: "step", value: (_, step) => step ?? "latest" },
        ...lines.map((line) => ({
          label: line.label,
          stroke: colourOf(line.colour),
          fill: lines.length === 1 ? () => `${colourOf(line.colour)()}1f` : undefined,
          width: 2,
          spanGaps: true,
          points: { show: line.points.length <= 12, size: 7, fill: colourOf("--card") },
          value: legend,
        })),
      ],
    };
  }
}

customElements.define("line-chart", LineChart);
