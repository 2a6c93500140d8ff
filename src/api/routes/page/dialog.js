// The dialog with all about one job, or about one GPU.

/** @import {Host} from "./types.js" */
import { choose, chosen, NO_DIALOG } from "./address.js";
import { fill, part, rememberFocus } from "./dom.js";
import { gpuDetails } from "./gpu-details.js";
import { jobDetails } from "./job-details.js";

const dialog = /** @type {HTMLDialogElement} */ (part("details"));
/** The title of what it shows. */
let shown = "";
let restoreFocus = () => {};

/** @param {Host} host */
export function drawDialog(host) {
  const { job, gpu } = chosen();
  const title = job ? `Job ${job}` : gpu && `GPU ${gpu}`;
  if (title) {
    fill("details-title", [title]);
    fill("facts", job ? jobDetails() : gpuDetails(host));
  }
  if (title === shown) return;
  shown = title;
  if (!title) {
    dialog.close();
    return restoreFocus();
  }
  if (!dialog.open) restoreFocus = rememberFocus();
  dialog.showModal();
  part("details-title").focus();
}

dialog.addEventListener("close", () => dialog.open || choose(NO_DIALOG));
part("close").addEventListener("click", () => choose(NO_DIALOG));
