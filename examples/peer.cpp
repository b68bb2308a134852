// A small runtime that implements opconform's wire protocol. It needs only the standard library:
//   c++ -O2 -std=c++17 peer.cpp -o peer && opconform run exec:./peer
#include <algorithm>
#include <cstdint>
#include <functional>
#include <iostream>
#include <map>
#include <string>
#include <string_view>
#include <vector>

// A minimal JSON parser. Numbers stay text until they are read, so that 64-bit integers are exact.
struct Json {
  std::string key, text;
  std::vector<Json> items;

  const Json* find(std::string_view name) const {
    for (auto& item : items)
      if (item.key == name) return &item;
    return nullptr;
  }
  int64_t number() const { return std::stoll(text); }
};

// Escapes are not decoded: these strings are only compared with one another.
Json parse(const char*& at) {
  Json value;
  if (*at == '[' || *at == '{') {
    bool is_object = *at++ == '{';
    while (*at != ']' && *at != '}') {
      std::string key;
      if (is_object) key = parse(at).text, ++at;
      value.items.push_back(parse(at));
      value.items.back().key = key;
      at += *at == ',';
    }
    ++at;
  } else if (*at == '"') {
    const char* start = ++at;
    while (*at != '"') at += *at == '\\' ? 2 : 1;
    value.text.assign(start, at++);
  } else {
    while (*at != ',' && *at != ']' && *at != '}') value.text += *at++;
  }
  return value;
}

using Ints = std::vector<int64_t>;
using Arguments = const std::vector<Json>&;

// A field that has its default is omitted, so a 0-dim tensor has no "sizes".
Ints ints(const Json* list) {
  Ints found;
  for (size_t at = 0; list && at < list->items.size(); ++at) found.push_back(list->items[at].number());
  return found;
}
Ints sizes(const Json& tensor) { return ints(tensor.find("sizes")); }
Ints strides(const Json& tensor) { return ints(tensor.find("strides")); }

std::string answer(bool yes) { return yes ? R"("answer":true)" : R"("answer":false)"; }
std::string answer(int64_t number) { return R"("answer":)" + std::to_string(number); }

bool is_contiguous(const Ints& sizes, const Ints& strides) {
  if (std::count(sizes.begin(), sizes.end(), 0)) return true;
  int64_t expected = 1;
  for (size_t dim = sizes.size(); dim-- > 0; expected *= sizes[dim])
    if (sizes[dim] != 1 && strides[dim] != expected) return false;
  return true;
}

bool same_shape(const Ints& a, const Ints& b) {
  auto is_one_element = [](const Ints& all) { return size_t(std::count(all.begin(), all.end(), 1)) == all.size(); };
  return a == b || (is_one_element(a) && is_one_element(b));
}

bool contains(const std::string& list, const std::string& item) {
  return item.find(';') == item.npos && (';' + list + ';').find(';' + item + ';') != list.npos;
}

const std::map<std::string, std::function<std::string(Arguments)>> methods = {
    {"is_contiguous", [](Arguments a) { return answer(is_contiguous(sizes(a[0]), strides(a[0]))); }},
    {"has_dim", [](Arguments a) {
       int64_t rank = std::max<size_t>(sizes(a[0]).size(), 1), dim = a[1].number();
       return answer(-rank <= dim && dim < rank);
     }},
    {"same_shape", [](Arguments a) {
       return answer(std::all_of(a.begin(), a.end(), [&](auto& x) { return same_shape(sizes(a[0]), sizes(x)); }));
     }},
    {"nonempty_size", [](Arguments a) -> std::string {
       Ints all = sizes(a[0]);
       if (all.empty()) return answer(int64_t{1});
       if (uint64_t(a[1].number()) >= all.size()) return R"("refused":"no such dim")";
       return answer(all[a[1].number()]);
     }},
    {"strided_index", [](Arguments a) {
       Ints steps = strides(a[0]), coordinate = ints(&a[1]);
       int64_t index = 0;
       for (size_t dim = 0; dim < steps.size(); ++dim) index += coordinate[dim] * steps[dim];
       return answer(index);
     }},
    {"contains", [](Arguments a) { return answer(contains(a[0].text, a[1].text)); }},
    {"keeps_class", [](Arguments a) {
       const Json* list = a[0].find("classes");
       return answer(!list || contains(list->text, a[1].text));
     }},
};

std::string hello() {
  std::string names = R"("pipelining")";  // it replies to its input in order
  for (auto& [name, _] : methods) names += ",\"" + name + '"';
  return R"("answer":{"protocol":1,"name":"peer","version":"1","methods":[)" + names + "]}";
}

int main() {
  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);) {
    const char* at = line.c_str();
    Json request = parse(at);
    const std::string& method = request.find("method")->text;
    std::string outcome = method == "hello" ? hello() : methods.at(method)(request.find("arguments")->items);
    std::cout << R"({"id":)" << request.find("id")->text << ',' << outcome << '}' << std::endl;  // which flushes
  }
}
