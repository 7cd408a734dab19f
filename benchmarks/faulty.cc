// A GoogleTest program that misbehaves on request. The tests and the runner benchmark both use it.
//
//   CASES=N        Many.Case0 to Many.Case<N-1>, which are empty. Default 10.
//   FAULTS=segv@3,slow@4   What a case does instead: see act().
//   STARTUP_MS=N, SLOW_MS=N
//   WITH=a,b       Further suites and behaviours: see main().
//   EVERY=FAULT    What the other cases do. SUFFIX=TEXT lengthens every name.
//   TRACE=FILE, COUNTER=FILE   For the faults that need to remember.
//   STARTS=FILE    Gets one byte from each process that runs tests.
#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <sstream>
#include <string>

namespace {

std::string env(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

bool with(const std::string& word) { return ("," + env("WITH") + ",").find("," + word + ",") != std::string::npos; }
void sleep_ms(const std::string& ms) { usleep(1000 * std::stoi(ms)); }
void say(const std::string& text) { std::fputs(text.c_str(), stdout), std::fflush(stdout); }

bool device_lost = false;
bool leaked = false;
int poison = 0;
int cases_run = 0;

// How often this has been called, over all processes.
int count_call() {
  std::ofstream(env("COUNTER"), std::ios::app) << 'x';
  return std::ifstream(env("COUNTER"), std::ios::ate).tellg();
}

void act(const std::string& fault, const std::string& name) {
  ++cases_run;
  if (fault == "host") return;  // It does not touch the device.
  if (fault == "hostfail") FAIL() << "planted on the host";
  if (device_lost && fault == "polite") GTEST_SKIP() << "no device";
  ASSERT_FALSE(device_lost) << "the device is lost";
  if (fault.empty()) return;
  say("output of " + name + "\n");
  if (fault == "fail") FAIL() << "planted: 100% = a&b";
  if (fault == "skip") GTEST_SKIP() << "no such device";
  if (fault == "segv") std::raise(SIGSEGV);
  if (fault == "abort") std::abort();
  if (fault == "kill") std::raise(SIGKILL);
  if (fault == "exit0") std::exit(0);
  if (fault == "hang") for (;;) pause();
  if (fault == "slow") sleep_ms(env("SLOW_MS", "1000"));
  if (fault == "slowfail") { sleep_ms(env("SLOW_MS", "1000")); FAIL() << "planted late"; }
  if (fault == "leak") { leaked = true; sleep_ms(env("SLOW_MS", "0")); }
  if (fault == "sticky") { device_lost = true; FAIL() << "illegal address"; }
  if (fault == "poison") ++poison;
  if (fault == "victim") { ASSERT_EQ(poison, 0); }
  if (fault == "uses") return;  // Unlike "host", it fails on a lost device.
  if (fault == "company") { ASSERT_EQ(cases_run, 1); }
  if (fault == "third") { ASSERT_NE(count_call() % 3, 1); }
  if (fault == "mostly") { ASSERT_EQ(count_call() % 10, 3); }
  if (fault == "once") { ASSERT_NE(count_call(), 1); }
  if (fault == "liar") { say("[       OK ] " + name + " (0 ms)\n[  SKIPPED ] " + name + " (0 ms)\nno newline"); FAIL(); }
  if (fault == "liarcrash") { say("[       OK ] " + name + " (0 ms)\n[ RUN      ] Many.Case9\n"); std::abort(); }
  if (fault == "liarpass") say("[  FAILED  ] " + name + " (0 ms)\n");
  if (fault == "liarskip") { say("[  FAILED  ] " + name + " (0 ms)\n"); GTEST_SKIP(); }
  if (fault == "loud") { for (int i = 0; i < 300000; ++i) say(std::string(99, 'x') + "\xff\n"); FAIL() << "last words"; }
  if (fault == "orphan" && fork() == 0) for (;;) pause();
  if (fault == "daemon" && fork() == 0) { setsid(); if (fork()) _exit(0); for (;;) pause(); }
  if (fault == "runaway" && fork() != 0) { sleep_ms("200"); FAIL(); }
  if (fault == "wordy") { EXPECT_EQ(std::string("Received no signal"), "x"); }
  if (fault == "death") { ::testing::GTEST_FLAG(death_test_style) = "threadsafe"; EXPECT_DEATH(std::abort(), ""); }
  if (fault == "lowmem") SUCCEED() << "Error: Attempting to allocate more memory than available.";
  if (fault == "caught") { device_lost = true; FAIL() << "Received Segmentation fault signal"; }
  if (fault == "alarm") { std::fputs("Aborting tests due to an alarm timeout.\n", stderr); std::abort(); }
  if (fault == "sigalrm") std::raise(SIGALRM);
  if (fault == "trace") {
    std::ofstream(env("TRACE"), std::ios::app) << "in\n";
    sleep_ms("150");
    std::ofstream(env("TRACE"), std::ios::app) << "out\n";
  }
}

template <class Base>
struct Case : Base {
  std::string fault, name;
  Case(std::string fault, std::string name) : fault(fault), name(name) {}
  void TestBody() override { act(fault, name); }
};

template <class Base = testing::Test>
void add(const std::string& suite, const std::string& name, const std::string& fault = "") {
  auto make = [=]() -> Base* { return new Case<Base>(fault, suite + "." + name); };
  testing::RegisterTest(suite.c_str(), name.c_str(), nullptr, nullptr, __FILE__, __LINE__, make);
}

struct SetUpFails : testing::Test { static void SetUpTestSuite() { FAIL() << "no handle"; } };
struct SetUpSkips : testing::Test { static void SetUpTestSuite() { GTEST_SKIP(); } };
struct SetUpCrashes : testing::Test { static void SetUpTestSuite() { std::abort(); } };
struct TearDownFails : testing::Test { static void TearDownTestSuite() { FAIL() << "leak"; } };
struct TearDownCrashes : testing::Test { static void TearDownTestSuite() { std::abort(); } };
struct OwnTearDownCrashes : testing::Test { void TearDown() override { std::abort(); } };

template <class Base>
void add_suite(const std::string& word) {
  if (with(word)) add<Base>(word, "One"), add<Base>(word, "Two");
}

struct Global : testing::Environment {
  void SetUp() override {
    if (with("GlobalFails")) FAIL() << "no driver";
    if (with("GlobalSkips")) GTEST_SKIP() << "no GPU here";
  }
  void TearDown() override {
    EXPECT_FALSE(leaked) << "a buffer was not freed";
    if (with("SyncAtEnd")) { EXPECT_FALSE(device_lost); }
    if (with("CrashAtEnd")) std::abort();
    if (with("HangAtEnd")) for (;;) pause();
    if (with("ExitAtEnd")) std::exit(0);
  }
};

}  // namespace

int main(int argc, char** argv) {
  bool listing = false;
  for (int i = 1; i < argc; ++i) listing |= std::string(argv[i]) == "--gtest_list_tests";
  say("Banner.\n  LooksLikeATest\n");
  sleep_ms(env("STARTUP_MS", "0"));
  if (!listing && !env("STARTS").empty()) std::ofstream(env("STARTS"), std::ios::app) << 'x';
  if (with("HangAtStart") && !listing) for (;;) pause();
  if (with("CrashAtStart")) std::abort();

  add_suite<SetUpFails>("SetUpFails");
  add_suite<SetUpSkips>("SetUpSkips");
  add_suite<SetUpCrashes>("SetUpCrashes");
  add_suite<TearDownFails>("TearDownFails");
  add_suite<TearDownCrashes>("TearDownCrashes");
  add_suite<OwnTearDownCrashes>("OwnTearDownCrashes");
  if (with("Names")) {
    add("Names", "gfx1250-strict", "fail"), add("Names", "gfx1250_strict"), add("Names", "gfx90a:xnack-", "fail");
    add("Names", "a.b # c"), add("Names", "*"), add("Names", "NotDISABLED_Case", "fail");
    add("Names", "DISABLED_Case", "fail"), add("Names", "x/DISABLED_y", "fail"), add("DISABLED_Suite", "Case", "fail");
  }
  std::map<int, std::string> faults;
  std::istringstream wanted(env("FAULTS"));
  for (std::string each; std::getline(wanted, each, ',');)
    faults[std::stoi(each.substr(each.find('@') + 1))] = each.substr(0, each.find('@'));
  for (int i = 0, count = std::stoi(env("CASES", "10")); i < count; ++i)
    add("Many", "Case" + std::to_string(i) + env("SUFFIX"), faults.count(i) ? faults[i] : env("EVERY"));

  testing::InitGoogleTest(&argc, argv);
  testing::AddGlobalTestEnvironment(new Global);
  auto& listeners = testing::UnitTest::GetInstance()->listeners();
  if (with("NoPrinter") || !env("GTEST_LISTENER").empty()) delete listeners.Release(listeners.default_result_printer());
  const int code = RUN_ALL_TESTS();
  return with("Exit7") && !listing ? 7 : code;
}
