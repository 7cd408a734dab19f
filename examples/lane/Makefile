GTEST ?= /usr/src/googletest/googletest

build/axpy-test: axpy_test.cc build/libaxpy.so build/gtest-all.o
	$(CXX) -I$(GTEST)/include -pthread $< build/gtest-all.o -Lbuild -laxpy '-Wl,-rpath,$$ORIGIN' -o $@

build/libaxpy.so: axpy.cc | build
	$(CXX) -shared -fPIC $< -o $@

build/gtest-all.o: | build
	$(CXX) -I$(GTEST) -I$(GTEST)/include -c $(GTEST)/src/gtest-all.cc -o $@

build:
	mkdir $@
