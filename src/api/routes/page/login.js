// The token: asking for it, and signing out.

import { part } from "./dom.js";

const TOKEN = "gpufence-token";
/** Carries the reason for the next question through a reload. */
const WAS_REFUSED = "gpufence-token-refused";

export const token = () => sessionStorage.getItem(TOKEN);

/** Loading the page anew is the one sure way to leave nothing of the host, in the page or in memory. */
export function signOut() {
  sessionStorage.removeItem(TOKEN);
  document.title = "gpufence";
  document.body.replaceChildren();
  location.reload();
}

/**
 * Returns once the reader has typed a token.
 * @param {boolean} hasShownHost
 */
export async function askForToken(hasShownHost) {
  if (token()) sessionStorage.setItem(WAS_REFUSED, "yes");
  if (hasShownHost) return new Promise(signOut);
  const [form, input] = [part("login"), /** @type {HTMLInputElement} */ (part("token"))];
  part("refusal").textContent = sessionStorage.getItem(WAS_REFUSED)
    ? "The agent does not know that token. It may be mistyped, or have been revoked."
    : "";
  for (const key of [TOKEN, WAS_REFUSED]) sessionStorage.removeItem(key);
  form.hidden = false;
  input.focus();
  await new Promise((resolve) => form.addEventListener("submit", resolve, { once: true }));
  sessionStorage.setItem(TOKEN, input.value.trim());
  [input.value, form.hidden] = ["", true];
}
