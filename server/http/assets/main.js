// Starts the parts of the page.
import { startChat } from "./chat.js";
import { startMonitor } from "./monitor.js";
import { loadModels, startSettings } from "./settings.js";
import { startTuning } from "./tuning.js";

startSettings();
startChat();
const retryTuning = startTuning(loadModels);
startMonitor(() => {
  loadModels();
  retryTuning();
});
