// A wire server for the kernel registry of TensorFlow.js. A backend's name is the namespace.
const readline = require("node:readline");
const tf = require("@tensorflow/tfjs-core");

class Outcome extends Error {
  constructor(key, message) { super(message); this.key = key; }
}
const buildKernel = ({ label, action, argument_index = 0 }) => ({ attrs }) => {
  if (action === "raise_label") throw new Error(label);
  return action === "return_argument" ? attrs.values[argument_index] : label;
};
const isInexact = (value) => typeof value === "number" && !Number.isSafeInteger(value);
const heldKernels = new Map();

function runKernel(config, { values }) {
  if (!config) throw new Outcome("refused", "no such kernel");
  if (values.flat(Infinity).some(isInexact)) throw new Outcome("unexercised", "over 53 bits");
  try { return { value: config.kernelFunc({ inputs: {}, attrs: { values } }) }; }
  catch (error) { return { error: error.message }; }
}

const methods = {
  register_function: (kernelName, kernel, backendName = "demo") =>
    tf.registerKernel({ kernelName, backendName, kernelFunc: buildKernel(kernel) }),
  override_function: (...args) => methods.register_function(...args),
  remove_function(name, backend = "demo") {
    try { tf.unregisterKernel(name, backend); }
    catch (error) { throw new Outcome("refused", error.message); }
  },
  has_function: (name, backend = "demo") => tf.getKernel(name, backend) !== undefined,
  list_functions: (backend = "demo") => tf.getKernelsForBackend(backend).map((k) => k.kernelName),
  call_function: (name, args, backend = "demo") => runKernel(tf.getKernel(name, backend), args),
  hold_function: (name) => void heldKernels.set(name, tf.getKernel(name, "demo")),
  call_held_function: (name, args) => runKernel(heldKernels.get(name), args),
};
const hello = {
  protocol: 1, name: "tfjs", version: tf.version_core,
  methods: [...Object.keys(methods), "has_namespaces"],
  dialects: { dispatch_dialect: { duplicate_names: "replace" } },
};

tf.env().set("PROD", true); // silences the warning about each replaced kernel
readline.createInterface({ input: process.stdin }).on("line", (line) => {
  const { id, method, arguments: args } = JSON.parse(line);
  let reply;
  try { reply = { answer: method === "hello" ? hello : methods[method](...args) ?? null }; }
  catch (error) { reply = { [error.key ?? "error"]: error.message }; }
  console.log(JSON.stringify({ id, ...reply }));
});
