// <line-chart .plot=${{ lines, format, highest, steps, best, unit }}>. `best` is a step to mark.
// `unit` names what the x axis counts, if that is not steps.
// A line has `label`, `colour` (a CSS variable) and `points`, and may be `dashed` or only `dots`.

const HEIGHT = 190;
const WHOLE_STEPS = [1, 2, 5].flatMap((digit) => Array.from({ length: 15 }, (_, power) => digit * 10 ** power));
const scheme = matchMedia("(prefers-color-scheme: dark)");
const colourOf = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

// uPlot's form of the data: the steps, and then each line's values at those steps.
function columnsOf(lines) {
  const steps = [...new Set(lines.flatMap((line) => line.points.map(([step]) => step)))].sort((a, b) => a - b);
  const valuesOf = (line) => {
    const byStep = new Map(line.points);
    return steps.map((step) => byStep.get(step) ?? null);
  };
  return [steps, ...lines.map(valuesOf)];
}

function markBest(chart, step) {
  const { ctx, bbox } = chart;
  const x = chart.valToPos(step, "x", true);
  const onTheRight = x > bbox.left + bbox.width / 2;
  ctx.save();
  ctx.strokeStyle = ctx.fillStyle = colourOf("--muted")();
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([4 * devicePixelRatio]);
  ctx.beginPath();
  ctx.moveTo(x, bbox.top);
  ctx.lineTo(x, bbox.top + bbox.height);
  ctx.stroke();
  ctx.textAlign = onTheRight ? "right" : "left";
  ctx.textBaseline = "middle";
  ctx.fillText("best", x + (onTheRight ? -4 : 4) * devicePixelRatio, bbox.top + bbox.height / 2);
  ctx.restore();
}

class LineChart extends HTMLElement {
  #plot;
  #chart;
  #drawn = {};
  #resizeObserver = new ResizeObserver(() => this.#chart?.setSize({ width: this.clientWidth, height: HEIGHT }));
  #recolour = () => this.#chart?.redraw(true, true);

  get plot() {
    return this.#plot;
  }

  set plot(plot) {
    this.#plot = plot;
    if (this.isConnected) this.#draw();
  }

  connectedCallback() {
    this.#resizeObserver.observe(this);
    scheme.addEventListener("change", this.#recolour);
    this.#draw();
  }

  disconnectedCallback() {
    this.#resizeObserver.disconnect();
    scheme.removeEventListener("change", this.#recolour);
    this.#chart?.destroy();
    this.#chart = null;
  }

  #draw() {
    const { lines, steps } = this.#plot;
    const columns = columnsOf(lines);
    const wanted = {
      shape: JSON.stringify([steps, this.#plot.highest, this.#plot.best, lines.map((line) => line.label)]),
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
    const { lines, format, highest, steps, best, unit } = this.#plot;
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
      hooks: { draw: best == null ? [] : [(chart) => markBest(chart, best)] },
      cursor: { y: false, drag: { x: false } },
      scales: { x: { time: false, range: [0, Math.max(steps, 1)] }, y: { range: highest ? [0, highest] : padded } },
      axes: [
        { ...axis, size: 26, space: unit ? 90 : 50, grid: { show: false }, incrs: WHOLE_STEPS.toSorted((a, b) => a - b) },
        { ...axis, size: 52, grid: { stroke: colourOf("--line"), width: 1 }, values: (_, ticks) => ticks.map(format) },
      ],
      series: [
        { label: unit ?? "step", value: (_, step) => step ?? "latest" },
        ...lines.map((line) => ({
          label: line.label,
          stroke: colourOf(line.colour),
          fill: lines.length === 1 ? () => `${colourOf(line.colour)()}1f` : undefined,
          width: 2,
          spanGaps: true,
          dash: line.dashed ? [6, 4] : undefined,
          ...(line.dots && { paths: () => null }),
          points: line.dots
            ? { show: true, size: 9, fill: colourOf(line.colour) }
            : { show: line.points.length <= 12, size: 7, fill: colourOf("--card") },
          value: legend,
        })),
      ],
    };
  }
}

customElements.define("line-chart", LineChart);
