// Reads an expression's text. It accepts exactly what `parse` in opfuse/core/expressions/expression.py does.
#pragma once

#include <cstdlib>
#include <optional>
#include <string_view>

#include "_kernels/ort/op.h"
#include "elementwise/functions.h"

namespace opfuse::elementwise {

// An input, a literal or a step.
struct Value {
  enum { kInput, kLiteral, kStep } role;
  char kind = kNumber;
  Set sources = 0;  // the inputs that it depends on
  float literal = 0;
  Function function{};
  std::vector<int> operands{};
};

struct Port {
  int value;
  DType dtype;
};

// The values start with the inputs, and each stands behind its operands.
struct Program {
  std::vector<Value> values;
  std::vector<Port> inputs, outputs;
};

class Parser {
 public:
  static Program parse(std::string_view text) {
    Parser parser;
    for (std::string_view statement : split(text, ";")) {
      try {
        parser.read(statement);
      } catch (const std::invalid_argument& error) {
        fail("the expression is damaged at '", shown(statement), "': ", error.what());
      }
    }
    require(!parser.program_.outputs.empty(), "the expression is damaged: it has no output");
    return std::move(parser.program_);
  }

 private:
  using Word = std::string_view;
  using Words = std::vector<Word>;
  static constexpr char kDigits[] = "0123456789", kSpaces[] = " \t\r\n";

  static Words split(Word text, const char* separators) {
    Words parts;
    for (size_t begin = 0, end; begin <= text.size(); begin = end + 1) {
      end = std::min(text.find_first_of(separators, begin), text.size());
      parts.push_back(text.substr(begin, end - begin));
    }
    return parts;
  }

  // Python must be able to decode the message.
  static std::string shown(Word text) {
    std::string result(text.substr(std::min(text.find_first_not_of(kSpaces), text.size()), 60));
    for (char& each : result) each = each >= ' ' && each <= '~' ? each : '?';
    return result;
  }

  static bool take(Word& word, char wanted) {
    const bool found = !word.empty() && word[0] == wanted;
    word.remove_prefix(found);
    return found;
  }

  // Moves from one to `limit` digits to the end of `digits`.
  static bool take_digits(Word& word, size_t limit, std::string& digits) {
    const size_t count = std::min(word.find_first_not_of(kDigits), word.size());
    digits += word.substr(0, count);
    word.remove_prefix(count);
    return count >= 1 && count <= limit;
  }

  static std::optional<float> literal(Word word) {
    if (word == "nan") return __builtin_nanf("");
    const float sign = take(word, '-') ? -1 : 1;
    if (word == "inf") return sign * __builtin_inff();
    std::string digits, exponent = "0";
    if (!take_digits(word, 40, digits)) return {};
    const size_t whole = digits.size();
    if (take(word, '.') && !take_digits(word, 40, digits)) return {};
    if (take(word, 'e')) {
      exponent = take(word, '+') || !take(word, '-') ? "+" : "-";
      if (!take_digits(word, 3, exponent)) return {};
    }
    if (!word.empty()) return {};
    // The decimal point is left out, since strtod would want the locale's. NumPy rounds through a double too.
    digits += "e" + std::to_string(std::stoi(exponent) - static_cast<int>(digits.size() - whole));
    return __builtin_copysignf(static_cast<float>(std::strtod(digits.c_str(), nullptr)), sign);
  }

  static DType dtype(Word word, bool is_input) {
    if (word == "float32") return DType::kFloat32;
    if (word == "float16") return DType::kFloat16;
    if (word == "bfloat16") return DType::kBFloat16;
    if (word == "bool") return DType::kBool;
    require(is_input && (word == "uint8" || word == "int32" || word == "int64"), "the dtype cannot be ", shown(word));
    return word == "uint8" ? DType::kUInt8 : word == "int32" ? DType::kInt32 : DType::kInt64;
  }

  static char kind_of(DType dtype) { return dtype == DType::kBool ? kTruth : kNumber; }
  static const char* kind_name(char kind) { return kind == kNumber ? "number" : kind == kTruth ? "truth" : "literal"; }

  void read(Word statement) {
    Words words = split(statement, kSpaces);
    words.erase(std::remove(words.begin(), words.end(), ""), words.end());
    auto& [values, inputs, outputs] = program_;
    if (words.size() >= 3 && words[1] == "=" && outputs.empty()) {
      require(++steps_ <= kMaxSteps, "there are more than ", kMaxSteps, " steps");
      define(words[0], step(words[2], {words.begin() + 3, words.end()}));
    } else if (words.size() == 3 && words[0] == "input" && !steps_ && outputs.empty()) {
      require(inputs.size() < kMaxInputs, "there are more than ", kMaxInputs, " inputs");
      const DType type = dtype(words[2], true);
      inputs.push_back({define(words[1], {Value::kInput, kind_of(type), Set{1} << inputs.size()}), type});
    } else {
      require(words.size() == 3 && words[0] == "output", "there must be inputs, then steps, then outputs");
      require(outputs.size() < kMaxOutputs, "there are more than ", kMaxOutputs, " outputs");
      const DType type = dtype(words[2], false);
      outputs.push_back({named(words[1], kind_of(type)), type});
    }
  }

  Value step(Word name, const Words& words) {
    int index = 0;
    while (index < kFunctionCount && name != kFunctions[index].name) ++index;
    require(index < kFunctionCount, "there is no function ", shown(name), "; a newer opfuse may have it");
    const Word takes = kFunctions[index].takes;
    require(words.size() == takes.size(), name, " takes ", takes.size(), " operands");
    Value result{Value::kStep, kFunctions[index].gives, 0, 0, static_cast<Function>(index)};
    for (size_t i = 0; i < words.size(); ++i) {
      result.operands.push_back(term(words[i], takes[i]));
      result.sources |= program_.values[result.operands.back()].sources;
    }
    require(result.sources != 0, "a step must read a value");
    return result;
  }

  int term(Word word, char kind) {
    const std::optional<float> number = literal(word);
    if (!number) return named(word, kind);
    require(kind != kTruth, shown(word), " is not a truth");
    return add("", {Value::kLiteral, kNumber, 0, *number});
  }

  size_t find(Word name) const { return std::find(names_.begin(), names_.end(), name) - names_.begin(); }

  int named(Word name, char kind) const {
    const size_t index = find(name);
    require(index < names_.size(), shown(name), " is not defined");
    require(program_.values[index].kind == kind, name, " is not a ", kind_name(kind));
    return static_cast<int>(index);
  }

  int define(Word name, Value value) {
    const bool is_spelled_right = name.size() <= 32 && name[0] >= 'a' && name[0] <= 'z' &&
                                  name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == Word::npos;
    const bool is_keyword = name == "input" || name == "output" || name == "inf" || name == "nan";
    require(is_spelled_right && !is_keyword, shown(name), " is not a name");
    require(find(name) == names_.size(), name, " is defined twice");
    return add(name, std::move(value));
  }

  int add(Word name, Value value) {
    names_.push_back(name);
    program_.values.push_back(std::move(value));
    return static_cast<int>(names_.size()) - 1;
  }

  Program program_;
  Words names_;  // one for each value
  int steps_ = 0;
};

}  // namespace opfuse::elementwise
