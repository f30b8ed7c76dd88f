// Shows the text that a Foveate node returns, in a box on that node.
import { app } from "../../scripts/app.js";

const NODES_WITH_TEXT = ["FoveateReport", "FoveateCompare", "FoveateCalibrate", "FoveateDoctor"];
const LEAST_WIDTH = 520;
const LEAST_HEIGHT = 140;

function addTextBox(node) {
  const box = document.createElement("textarea");
  box.className = "comfy-multiline-input";
  box.readOnly = true;
  box.placeholder = "The report appears here when the workflow has run.";
  box.style.fontFamily = "monospace";
  box.style.fontSize = "13px";
  // The text is no input, so neither a queued prompt nor a saved workflow holds it.
  const options = { serialize: false, getMinHeight: () => LEAST_HEIGHT };
  node.addDOMWidget("report", "foveate_report", box, options).serialize = false;
  node.setSize([Math.max(node.size[0], LEAST_WIDTH), node.computeSize()[1]]);
  return box;
}

app.registerExtension({
  name: "Foveate.Report",
  nodeCreated(node) {
    if (!NODES_WITH_TEXT.includes(node.comfyClass)) return;
    const box = addTextBox(node);
    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      onExecuted?.call(this, output);
      box.value = output.text.join("\n");
    };
  },
});
