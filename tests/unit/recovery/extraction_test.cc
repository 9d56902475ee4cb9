#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <set>

#include "restore/guest_files.h"
#include "tests/support/results.h"

namespace ark {
namespace {

namespace fs = std::filesystem;

// Says whatever a damaged or crafted filesystem might.
class MadeUpFiles final : public GuestFiles {
 public:
  Result<GuestFile> Examine(const std::string& /*path*/) override { return top; }
  Result<std::vector<GuestFile>> List(const std::string& folder) override {
    return folder == "/top" ? in_top : in_others;
  }
  Result<std::string> ReadLink(const std::string& /*path*/) override { return link_target; }
  Status Download(const std::string& path, int fd) override {
    EXPECT_EQ(write(fd, "guest", 5), 5);
    return path.ends_with("unreadable") ? Error(ErrorCode::kIo, "a bad block") : Status();
  }

  GuestFile top{"top", S_IFDIR};
  std::vector<GuestFile> in_top;
  std::vector<GuestFile> in_others{{"planted", S_IFREG}};
  std::string link_target;
};

class Extracting : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = fs::temp_directory_path() / "ark-extraction.XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    root_ = name;
    fs::create_directories(root_ / "target");
    fs::create_directories(root_ / "outside");
  }
  void TearDown() override { fs::remove_all(root_); }

  Result<Extraction> Get(const std::string& destination = "target", const Status& go_on = {}) {
    return Extract(guest_, "/top", root_ / destination, [&](const Extraction&) { return go_on; });
  }
  std::set<std::string> Tree() const {
    std::set<std::string> paths;
    for (const auto& entry : fs::recursive_directory_iterator(root_)) {
      paths.insert(entry.path().lexically_relative(root_));
    }
    return paths;
  }

  fs::path root_;
  MadeUpFiles guest_;
};

TEST_F(Extracting, AHostileNameCannotWriteOutsideTheTarget) {
  guest_.link_target = root_ / "outside";
  guest_.in_top = {{"../../outside/a", S_IFREG},
                   {root_ / "outside/b", S_IFREG},
                   {"..", S_IFDIR},
                   {".", S_IFDIR},
                   {"", S_IFREG},
                   {std::string("..\0x", 4), S_IFDIR},
                   {"twice", S_IFLNK},
                   {"twice", S_IFDIR},
                   {"twice", S_IFREG},
                   {"twice/c", S_IFREG},
                   {"good", S_IFREG}};
  const Extraction done = Get().value();
  EXPECT_EQ(done.failed.size(), 9U);
  EXPECT_EQ(Tree(), (std::set<std::string>{"outside", "target", "target/top", "target/top/good",
                                           "target/top/twice"}));
}

TEST_F(Extracting, ALinkThatIsAlreadyThereIsNeitherFollowedNorReplaced) {
  fs::create_symlink(root_ / "outside", root_ / "target/top");
  EXPECT_TRUE(FailsWith(Get(), ErrorCode::kExists, "top"));
  guest_.top.mode = S_IFREG;
  fs::remove(root_ / "target/top");
  fs::create_symlink(root_ / "outside/new", root_ / "target/top");
  EXPECT_TRUE(FailsWith(Get(), ErrorCode::kExists, "top"));
  EXPECT_TRUE(fs::is_empty(root_ / "outside"));
}

TEST_F(Extracting, ALoopOfFoldersEnds) {
  guest_.in_top = guest_.in_others = {{"d", S_IFDIR}};
  EXPECT_EQ(Get().value().failed.size(), 1U);
}

TEST_F(Extracting, AFileThatCannotBeReadLeavesNoHalfAndTheRestIsCopied) {
  guest_.in_top = {{"unreadable", S_IFREG}, {"null", S_IFCHR}, {"su", S_IFREG | 06755}};
  const Extraction done = Get("new/").value();
  EXPECT_EQ(done.failed.size(), 1U);
  EXPECT_EQ(done.skipped, std::vector<std::string>{"/top/null"});
  EXPECT_EQ(Tree(), (std::set<std::string>{"new", "new/su", "outside", "target"}));
  EXPECT_EQ(fs::status(root_ / "new/su").permissions(), fs::perms{0755});
}

TEST_F(Extracting, AnInterruptionIsAFailure) {
  guest_.in_top = {{"a", S_IFREG}};
  EXPECT_TRUE(FailsWith(Get("target", Error(ErrorCode::kIo, "stop")), ErrorCode::kIo, "stop"));
}

}  // namespace
}  // namespace ark
