// The definitions that only a reproducer uses, after those of values.h.
// Definitions.
bool is_guard_before;

template <class T> void* make_data(size_t count, std::initializer_list<T> items = {}) {
  // The data touches an inaccessible page, so an access beyond it is a crash.
  size_t size = count * sizeof(T), span = (size / 65536 + 1) * 65536, guard = 1 << 26;
  char* start = static_cast<char*>(mmap(0, span + 2 * guard, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0)) + guard;
  mprotect(start, span, PROT_READ | PROT_WRITE);
  void* data = memset(is_guard_before ? start : start + span - size, 0x7f, size);
  std::copy(items.begin(), items.end(), static_cast<T*>(data));
  return data;
}

template <class T> bool is_wrong(EValue* value, std::vector<int32_t> sizes, std::vector<double> expected, double tolerance) {
  Tensor tensor = value->toTensor();
  if (!tensor.sizes().equals({sizes.data(), sizes.size()})) return puts("the sizes are wrong"), true;
  for (size_t index = 0; index < expected.size(); ++index) {  // in the order of memory
    double actual = tensor.const_data_ptr<T>()[index], right = expected[index];
    if (actual != right && !(std::abs(actual - right) <= tolerance) && !(std::isnan(actual) && std::isnan(right)))
      return printf("element %zu: expected %.9g, got %.9g\n", index, right, actual), true;
  }
  return false;
}
