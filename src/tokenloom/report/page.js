// Draws the figures that charts.py built, on the x axis that the reader chose, and those that joints.py built.
// The backgrounds are transparent and the greys are mid-tones, so one layout suits the light and the dark page.
const axis = { gridcolor: "#8883", zerolinecolor: "#8886", automargin: true, title: { standoff: 8 } };
const layout = {
  font: { family: "Inter, system-ui, sans-serif", size: 11.5, color: "#7a8190" },
  paper_bgcolor: "transparent",
  plot_bgcolor: "transparent",
  modebar: { bgcolor: "transparent", color: "#8888", activecolor: "#888" },
  margin: { l: 56, r: 18, t: 28, b: 40 },
  xaxis: { ...axis, showgrid: false, zeroline: false, ticks: "outside", tickcolor: "#8886", hoverformat: ",d" },
  yaxis: { ...axis, tickformat: ",~g" },
  yaxis2: { overlaying: "y", range: [20, -0.5], visible: false, fixedrange: true }, // Rows of event markers.
  legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", tracegroupgap: 0 },
  hovermode: "x unified",
  hoverlabel: { bgcolor: "white", font: { color: "#1d2129" }, namelength: -1 },
  // On a touch screen, a drag scrolls the page until the reader presses the zoom button.
  dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
};
const data = { scatter: [{ mode: "lines", cliponaxis: false, hovertemplate: "%{y:.5~g} at %{x}" }] };
// The buttons are listed so that Plotly adds none that would upload a chart.
const modeBarButtons = [["zoom2d", "pan2d", "resetScale2d"]];
const config = { modeBarButtons, responsive: true, displaylogo: false, showTips: false, typesetMath: false };
const xAxis = document.querySelector("select");

function draw(plot, figure) {
  Plotly.newPlot(plot, figure.data, { ...figure.layout, template: { data, layout } }, config);
}

function drawCharts() {
  const figures = JSON.parse(document.getElementById("figures").textContent)[xAxis.value];
  document.querySelectorAll(".plot").forEach((plot, index) => draw(plot, figures[index]));
}

if (xAxis) {
  xAxis.addEventListener("change", drawCharts);
  drawCharts();
}
document.querySelectorAll(".joint").forEach((plot) => draw(plot, JSON.parse(plot.dataset.figure)));
